"""Exports of small random models, against the libraries that define them."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import tta_jax
from tta_jax.models._pytorch import worker

pytestmark = pytest.mark.pretrained
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

EXPORTED = Path(__file__).parent / "exported"
SIDE, CLASSES, WEIGHTS = 32, 5, "model.safetensors"
VIT = {
    "image_size": SIDE,
    "patch_size": 8,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SWIN = {"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
TIMM_VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
FROM_TRANSFORMERS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "mobilevit": {
        "hidden_sizes": [8, 8, 8],
        "neck_hidden_sizes": [4, 4, 8, 8, 8, 8, 16],
        "output_stride": 16,
    },
    "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
    "convnextv2": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "dinov2": VIT | {"image_size": 48, "use_swiglu_ffn": True},  # its positions are interpolated
    "clip": {"vision_config": VIT | {"intermediate_size": 24}},
    "siglip": {"vision_config": VIT | {"intermediate_size": 24}},
    "beit": VIT | {"intermediate_size": 24, "use_relative_position_bias": True},
    "deit": VIT | {"intermediate_size": 24, "architectures": ["DeiTForImageClassificationWithTeacher"]},
    "swin": SWIN | {"image_size": SIDE},
}
FROM_TIMM = {
    "resnet10t": {"channels": [8, 8, 16, 16]},
    "test_efficientnet_gn": {},
    "tf_mobilenetv3_small_075": {},
    "densenet121": {"growth_rate": 4, "block_config": [2, 2]},
    "test_nfnet": {},
    "vit_small_patch14_reg4_dinov2": TIMM_VIT,
    "vit_base_patch16_clip_224": TIMM_VIT,
    "vit_base_patch16_siglip_224": TIMM_VIT,
    "beit_base_patch16_224": TIMM_VIT,
    "swin_tiny_patch4_window7_224": SWIN | {"img_size": SIDE},
}


def scrambled(module):
    """Leaves no parameter or statistic at 0 or 1, and the activations at a size that depends on the input."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        size = parameter[0].numel() ** -0.5 if parameter.squeeze().ndim > 1 else 0.2
        parameter.data = size * torch.randn_like(parameter) + (parameter.data == 1)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data = 0.5 + torch.rand_like(layer.weight)
    with torch.no_grad():
        module.train()(torch.randn(32, 3, SIDE, SIDE))
    for name, statistic in module.named_buffers():
        if name.endswith("running_var"):
            statistic.mul_(1.1).add_(1e-3)
    return module.eval()


def save_random(family, folder):
    if family in FROM_TIMM:
        module = scrambled(timm.create_model(family, num_classes=CLASSES, **FROM_TIMM[family]))
        module.pretrained_cfg |= {"input_size": (3, SIDE, SIDE)}
        timm.models.save_for_hf(module, folder, model_args=FROM_TIMM[family], safe_serialization=True)
        return
    config = transformers.AutoConfig.for_model(family, num_labels=CLASSES, **FROM_TRANSFORMERS[family])
    scrambled(transformers.AutoModelForImageClassification.from_config(config)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=SIDE).save_pretrained(folder)


def in_its_library(folder):
    if "pretrained_cfg" in json.loads((folder / "config.json").read_text()):
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return transformers.AutoModelForImageClassification.from_pretrained(folder).eval()


def their_logits(module, pixels):
    result = module(torch.tensor(pixels).permute(0, 3, 1, 2).contiguous())
    return getattr(result, "logits", result)


def their_gradients(module, loss, scratch):
    """By the checkpoint's names: the library saves the gradients as if they were the weights."""
    loss.backward()
    for parameter in module.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    if not hasattr(module, "save_pretrained"):
        return {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    module.save_pretrained(scratch)
    return load_file(scratch / WEIGHTS)


def of_scales_and_shifts(gradients, weights, names):
    """The chain rule, for the scale and shift by channel that convolutions get in a model without norms."""
    found = {}
    for kernel in (name.removesuffix("/scale") for name in names if name.endswith("/scale")):
        bias = kernel.removesuffix("weight") + "bias"
        through_kernel = (gradients[kernel] * weights[kernel]).sum(axis=(1, 2, 3))
        found[f"{kernel}/scale"] = through_kernel + gradients[bias] * weights[bias]
        found[f"{kernel}/shift"] = gradients[bias]
    return found


def adapted(classifier, examples):
    """The parameters after one step of Tent, and the names of those that it moved."""
    adapter = tta_jax.adapter(classifier.apply, tta_jax.tent(), optax.adam(0.02), privacy=None)
    state, _ = jax.jit(adapter.step)(classifier.params, adapter.init(classifier.params), examples)
    params = adapter.merge(classifier.params, state)
    return params, [name for name in params if not np.array_equal(params[name], classifier.params[name])]


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize("family", [*FROM_TRANSFORMERS, *FROM_TIMM])
def test_a_family_agrees_with_its_library_before_and_after_adapting(family, tmp_path, record_property):
    source, out = tmp_path / "source", tmp_path / "out"
    save_random(family, source)
    rng = np.random.default_rng(0)
    pixels, weights = (
        np.float32(rng.normal(size=(4, SIDE, SIDE, 3))),
        np.float32(rng.normal(size=(4, CLASSES))),
    )
    classifier, module = tta_jax.load_classifier(source), in_its_library(source)
    apply, expected = jax.jit(classifier.apply), their_logits(module, pixels)
    before = expected.detach().numpy()
    assert before.std(axis=0).max() > 1e-2  # the logits do depend on the image

    params, moved = adapted(classifier, pixels)
    ours = jax.jit(jax.grad(lambda params: (classifier.apply(params, pixels) * weights).sum()))(
        classifier.params
    )
    theirs = their_gradients(module, (expected * torch.tensor(weights)).sum(), tmp_path / "gradients")
    theirs |= of_scales_and_shifts(theirs, load_file(source / WEIGHTS), moved)
    ours, theirs = (np.concatenate([np.ravel(each[name]) for name in moved]) for each in (ours, theirs))

    classifier.save(params, out)
    assert load_file(out / WEIGHTS).keys() == load_file(source / WEIGHTS).keys()
    after = their_logits(in_its_library(out), pixels).detach().numpy()
    assert np.abs(after - before).max() > 1e-3

    errors = {
        "logits": np.abs(apply(classifier.params, pixels) - before).max(),
        "gradients": np.linalg.norm(ours - theirs) / np.linalg.norm(theirs),
        "adapted logits": np.abs(apply(params, pixels) - after).max(),
    }
    record_property("errors", " ".join(f"{name} {error:.0e}" for name, error in errors.items()))
    assert errors["logits"] < 1e-4
    assert errors["gradients"] < 1e-3
    assert errors["adapted logits"] < 1e-4


def test_a_second_start_and_the_adapted_output_need_no_pytorch(photos, tmp_path, exports):
    tta_jax.adapt_folder(photos, model=EXPORTED / "resnet", out=tmp_path / "out", epsilon=10)
    (entry,) = exports.iterdir()
    assert (EXPORTED / "cache" / entry.name).exists()
    program = f"""
import pathlib, sys, tta_jax
from _dp_nn.graphs import export_cache
from tta_jax.models._pytorch import worker
export_cache.folder, worker.run = lambda: pathlib.Path({str(exports)!r}), None
tta_jax.load_classifier({str(tmp_path / "out")!r})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def _in_this_process(monkeypatch):
    """Spares a test the start of another PyTorch."""
    monkeypatch.setattr(worker, "run", lambda request: worker._export(**json.loads(json.dumps(request))))


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize(
    ("name", "changes", "without", "cause"),
    [
        ("resnet", {"architectures": None}, "classifier.", r"classifier.1.\w+ is missing"),
        ("resnet", {}, "resnet.embedder.embedder.normalization.running_var", "running_var is missing"),
        ("resnet", {"depths": [2]}, None, r"layers.1.* is missing"),
        ("dinov2", {"qkv_bias": False}, None, "has no place in the model"),
        ("resnet", {"hidden_sizes": [7]}, None, "has shape .*, but the settings imply"),
        ("resnet", {"model_type": "bert"}, None, "no image classifier of type 'bert'"),
        ("timm", {"architecture": "resnet1000"}, None, "no architecture 'resnet1000'"),
        ("timm", {"architecture": "local-dir:resnet10t"}, None, "no architecture"),
        ("timm", {"model_args": {"checkpoint_path": "other.pth"}}, None, "checkpoint_path"),
        ("timm", {}, "fc.", "Missing key.*fc.weight"),
    ],
)
def test_a_checkpoint_never_gets_random_weights(tmp_path, name, changes, without, cause):
    folder = tmp_path / name
    save_random("resnet10t", folder) if name == "timm" else shutil.copytree(EXPORTED / name, folder)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    tensors = load_file(folder / WEIGHTS)
    save_file({k: t for k, t in tensors.items() if not (without and k.startswith(without))}, folder / WEIGHTS)
    with pytest.raises(ValueError, match=cause) as refusal:
        tta_jax.load_classifier(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.usefixtures("_in_this_process")
def test_a_timm_model_inside_transformers_wrapper_keeps_its_names(tmp_path):
    save_random("resnet10t", source := tmp_path / "source")
    tensors = {f"timm_model.{name}": tensor for name, tensor in load_file(source / WEIGHTS).items()}
    pixels = np.ones((1, SIDE, SIDE, 3), np.float32)
    expected = their_logits(in_its_library(source), pixels).detach()
    save_file(tensors, source / "wrapped")
    (source / "wrapped").replace(source / WEIGHTS)
    classifier = tta_jax.load_classifier(source)
    np.testing.assert_allclose(jax.jit(classifier.apply)(classifier.params, pixels), expected, atol=1e-4)
    classifier.save(classifier.params, tmp_path / "out")
    np.testing.assert_equal(load_file(tmp_path / "out" / WEIGHTS), tensors)


@pytest.mark.parametrize("shards", [1, 2])
def test_pytorchs_files_load_and_come_back_as_safetensors(golden, tmp_path, shards):
    folder = shutil.copytree(golden / "hf_vit", tmp_path / "source", ignore=shutil.ignore_patterns(WEIGHTS))
    state = {name: torch.tensor(t).bfloat16() for name, t in load_file(golden / "hf_vit" / WEIGHTS).items()}
    files = {name: f"pytorch_model-{i % 2 + 1}-of-2.bin" for i, name in enumerate(state)}
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
    else:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
        for file in set(files.values()):
            torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    classifier = tta_jax.load_classifier(folder)
    classifier.save(classifier.params, tmp_path / "out")
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / "out" / WEIGHTS)
    torch.testing.assert_close(saved, state, rtol=0, atol=0)


def test_a_pytorch_file_that_holds_more_than_tensors_is_refused(golden, tmp_path):
    folder = shutil.copytree(golden / "hf_vit", tmp_path / "source", ignore=shutil.ignore_patterns(WEIGHTS))

    class Acts:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Acts()}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is damaged, or holds more"):
        tta_jax.load_classifier(folder)
    assert not (tmp_path / "ran").exists()


class Awkward(torch.nn.Module):
    """It has a shared layer, equal tensors, a buffer that is not persistent, dropout and an unused layer."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.register_buffer("centre", torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), persistent=False)
        self.stem, self.shared = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.body = nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh(), nn.BatchNorm2d(4), nn.Dropout(), self.shared)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(4 * 4 * 6, CLASSES)

    def forward(self, images):
        features = self.body(self.shared(self.stem(images - self.centre)))
        return {"features": features, "logits": self.head(features.flatten(1))}


@pytest.mark.parametrize(("shape", "dtype"), [((3, 6, 8), "float32"), ((6, 8, 3), "bfloat16")])
def test_a_module_is_left_as_it_was_and_takes_the_adapted_state_back(shape, dtype, tmp_path, capfd):
    torch.manual_seed(0)
    module = Awkward().to(getattr(torch, dtype))
    before = copy.deepcopy(module.state_dict())
    classifier = tta_jax.from_torch(module, input_shape=shape, labels="abcde", mean=0.5, std=(1, 2, 4))
    assert capfd.readouterr() == ("", "")
    assert all(layer.training for layer in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(classifier.state_dict(classifier.params), before, rtol=0, atol=0)
    white = classifier.preprocess(Image.new("RGB", (20, 20), "white"))
    np.testing.assert_allclose(white, np.broadcast_to([0.5, 0.25, 0.125], (6, 8, 3)))

    pixels = np.float32(np.random.default_rng(0).normal(size=(4, 6, 8, 3)))
    params, moved = adapted(classifier, pixels)
    assert sorted(moved) == [f"{n}.{p}" for n in ("body.0", "body.2", "shared") for p in ("bias", "weight")]
    module.float().eval().load_state_dict(state := classifier.state_dict(params))
    expected = their_logits(module, pixels)["logits"].detach()
    np.testing.assert_allclose(classifier.apply(params, pixels), expected, atol=1e-5)
    classifier.save(params, tmp_path)
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / WEIGHTS)
    torch.testing.assert_close(saved, state, rtol=0, atol=0)


def test_a_swin_with_fused_attention_exports_from_python():
    config = transformers.SwinConfig(**FROM_TRANSFORMERS["swin"] | {"depths": [2], "num_heads": [2]})
    module = scrambled(transformers.SwinForImageClassification(config))
    classifier = tta_jax.from_torch(module, input_shape=(3, SIDE, SIDE))
    pixels = np.float32(np.random.default_rng(0).normal(size=(2, SIDE, SIDE, 3)))
    logits = jax.jit(classifier.apply)(classifier.params, pixels)
    np.testing.assert_allclose(logits, their_logits(module, pixels).detach(), atol=1e-4)


def test_signals_reach_a_module_as_they_are():
    nn = torch.nn
    module = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(15, 4)).eval()
    classifier = tta_jax.from_torch(module, input_shape=(2, 7), multi_label=True)
    signals = torch.randn(3, 2, 7)
    logits = classifier.apply(classifier.params, signals.numpy())
    np.testing.assert_allclose(logits, module(signals).detach(), atol=1e-5)
    assert (classifier.labels, classifier.multi_label) == (tuple("0123"), True)


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (Branching(4, 4), {}, "Branching: PyTorch could not export it: .*data-dependent"),
        (torch.nn.Linear(5, 2), {}, "Linear: PyTorch could not export it"),
        (torch.nn.LSTMCell(4, 2), {}, "neither a tensor nor an object with `logits`"),
        (torch.nn.Linear(4, 2), {"input_shape": (2, 4)}, "no classifier"),
        (torch.nn.Linear(4, 2), {"labels": ["a"]}, "2 logits, but there are 1 labels"),
        (torch.nn.Linear(4, 2), {"mean": 0.5}, "mean and std prepare images"),
        (torch.nn.Linear(4, 2), {"input_shape": (None, 4)}, "input_shape must be"),
        (torch.nn.Linear(4, 2, device="meta"), {}, "weight has no values"),
        ({"weight": 1}, {}, "not a dict"),
    ],
)
def test_a_module_that_cannot_be_adapted_gets_one_message(module, settings, cause, capfd):
    with pytest.raises(ValueError, match=cause) as refusal:
        tta_jax.from_torch(module, **{"input_shape": (4,)} | settings)
    assert "\n" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")
