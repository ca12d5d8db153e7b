"""Remakes tests/tta_jax/golden: tiny random checkpoints, and their logits according to their own libraries.

Run it with the `oracles` extra installed.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

GOLDEN = Path(__file__).parents[1] / "tta_jax" / "golden"
LABELS = {0: "cat", 1: "dog, hound", 2: "=fox"}
COLOURS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}

# Every class's defaults, then settings that change what a class does. Each goes with "hf_convnext", which
# takes any size, unless its name starts with "vit".
CLASSES = [
    *("Beit", "Bit", "Blip", "ChineseCLIP", "CLIP", "ConvNext"),
    *("DeiT", "MobileNetV1", "MobileNetV2", "Pvt", "Siglip", "ViT"),
    *("EfficientNet", "Levit", "MobileViT", "PoolFormer", "Segformer"),
]
CLIP = {"image_processor_type": "CLIPImageProcessor", "size": 18, "crop_size": 16}
CONVNEXT = {"size": {"shortest_edge": 21}, "do_center_crop": True}
EFFICIENTNET = {"image_processor_type": "EfficientNetImageProcessor", "size": 20, "image_std": COLOURS["std"]}
MOBILEVIT = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 20, "crop_size": 16}
POOLFORMER = {"image_processor_type": "PoolFormerImageProcessor", "crop_size": 16}
OBLONG = {"height": 18, "width": 24}
PROCESSORS = {
    **{name: {"image_processor_type": f"{name}ImageProcessor"} for name in CLASSES},
    "vit, CLIP": CLIP,
    "vit, fast CLIP": CLIP | {"image_processor_type": "CLIPImageProcessorFast", "crop_size": [16, 16]},
    "vit, feature extractor": {"feature_extractor_type": "DeiTFeatureExtractor", "size": 19, "crop_size": 16},
    "vit, ConvNext": {"image_processor_type": "ConvNextImageProcessor", "size": 16, "crop_pct": 0.8},
    "vit, crop alone": {"do_resize": False, "do_center_crop": True, "crop_size": [16, 16]},
    "two crops": CONVNEXT | {"crop_size": {"height": 12, "width": 14}},
    "crop pads": CONVNEXT | {"crop_size": 24},
    "squash and crop": CONVNEXT | {"size": 384, "crop_pct": None, "crop_size": 300},
    "offset": EFFICIENTNET | {"rescale_factor": 1 / 127.5, "rescale_offset": True, "include_top": False},
    "top alone": EFFICIENTNET | {"do_normalize": False, "do_center_crop": True, "crop_size": 17},
    "Levit squashes": {"image_processor_type": "LevitImageProcessor", "size": OBLONG, "crop_size": 16},
    "Levit by number": {"image_processor_type": "LevitImageProcessor", "size": 20, "crop_size": 16},
    "MobileViT in RGB": MOBILEVIT | {"do_flip_channel_order": False},
    "MobileViT never normalises": MOBILEVIT | {"do_normalize": True},
    "ViT never flips": {"image_processor_type": "ViTImageProcessor", "do_flip_channel_order": True},
    "PoolFormer oblong": POOLFORMER | {"size": OBLONG},
    "PoolFormer square": POOLFORMER | {"size": {"height": 20, "width": 20}, "crop_pct": 0.8},
    "Segformer never crops": {"image_processor_type": "SegformerImageProcessor", "size": 20}
    | {"do_center_crop": True, "crop_size": 16},
}
# Changes to the timm checkpoints' model_args and pretrained_cfg, and the tensors that they make needless.
TIMM = {
    "timm_vit": (
        {"qkv_bias": False, "act_layer": "quick_gelu", "patch_size": [8, 8], "attn_drop_rate": 0.1}
        | {"class_token": True, "dynamic_img_size": True, "fc_norm": False, "weight_init": "jax"},
        {"crop_pct": 1.1},
        "qkv.bias",
    ),
    "timm_convnext": (
        {"ls_init_value": None, "act_layer": "relu", "head_init_scale": 0.1, "kernel_sizes": 7},
        {"crop_mode": "squash", "input_size": [3, 32, 40]},
        "gamma",
    ),
}
CROP_MODES = {
    "border": {"crop_mode": "border", "crop_pct": 1.0},
    "oblong border": {"crop_mode": "border", "input_size": [3, 32, 45]},
    "oblong centre": {"crop_mode": "center", "input_size": [3, 45, 32]},
}


def photos():
    rng = np.random.default_rng(0)
    for name, size in {"tall.png": (41, 57), "wide.png": (63, 30)}.items():
        coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize(size, Image.Resampling.NEAREST).save(GOLDEN / name)
        yield Image.open(GOLDEN / name)


def scramble(model):
    """Default initial values hide mistakes: zero biases, unit scales, a negligible layer scale."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn_like(parameter) + (parameter.data == 1)
    return model.eval()


def hugging_face(name, model, processor, images):
    scramble(model).save_pretrained(GOLDEN / name)
    processor.save_pretrained(GOLDEN / name)
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    return pixels, model(pixels).logits


def from_timm(name, architecture, arguments, preprocessing, images):
    model = scramble(timm.create_model(architecture, num_classes=3, **arguments))
    model.pretrained_cfg |= {"input_size": (3, 32, 32), **COLOURS, **preprocessing}
    config = {"label_names": list(LABELS.values())}
    timm.models.save_for_hf(model, GOLDEN / name, config, arguments, safe_serialization=True)
    return run_timm(GOLDEN / name, images)


def run_timm(folder, images):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in images])
    return pixels, model(pixels)


def sample(pixels):
    """The shape of images [B, C, H, W], and about 4 x 4 of their pixels, channels last."""
    pixels = np.asarray(pixels).transpose(0, 2, 3, 1)
    steps = [max(side - 1, 3) // 3 for side in pixels.shape[1:3]]
    few = pixels[:, :: steps[0], :: steps[1]].ravel().astype(float).round(6).tolist()
    return {"shape": pixels.shape[1:], "steps": steps, "pixels": few}


def processor_variant(name, settings, images, scratch):
    base = "hf_vit" if name.startswith("vit") else "hf_convnext"
    folder = shutil.copytree(GOLDEN / base, scratch / name)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return {"base": base, "settings": settings, **sample(processor(images)["pixel_values"])}


def timm_variant(name, arguments, preprocessing, needless, images, scratch):
    folder = shutil.copytree(GOLDEN / name, scratch / name)
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] |= arguments
    config["pretrained_cfg"] |= preprocessing
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(GOLDEN / name / "model.safetensors")
    kept = {key: value for key, value in tensors.items() if not key.endswith(needless)}
    save_file(kept, folder / "model.safetensors")
    pixels, logits = run_timm(folder, images)
    return {"config": config, "needless": needless, "logits": logits.tolist(), **sample(pixels)}


def variants(images, scratch):
    """Writes the checkpoints' other settings with their results, one on each line."""
    cases = {name: processor_variant(name, case, images, scratch) for name, case in PROCESSORS.items()}
    cases |= {name: timm_variant(name, *case, images, scratch) for name, case in TIMM.items()}
    for name, mode in CROP_MODES.items():
        cases[name] = timm_variant("timm_convnext", {}, mode, (), images, scratch / name)
    lines = (json.dumps({"name": name, **case}) + "\n" for name, case in cases.items())
    (GOLDEN / "variants.jsonl").write_text("".join(lines))


def other_tensor_names(scratch):
    """Saves both ViTs again under the names of transformers' modules, and one of them in shards."""
    load = transformers.AutoModelForImageClassification.from_pretrained
    shards = GOLDEN / "hf_vit_shards"
    load(GOLDEN / "hf_vit").save_pretrained(shards, save_original_format=False, max_shard_size="5KB")
    shutil.copy(GOLDEN / "hf_vit" / "preprocessor_config.json", shards)
    folder = shutil.copytree(GOLDEN / "timm_vit", scratch / "wrapped")
    config = json.loads((folder / "config.json").read_text())
    del config["model_args"]["num_classes"]  # the wrapper passes it too, which timm rejects
    (folder / "config.json").write_text(json.dumps(config))
    load(folder).save_pretrained(GOLDEN / "timm_vit_wrapped", save_original_format=False)


def main():
    shutil.rmtree(GOLDEN, ignore_errors=True)
    GOLDEN.mkdir()
    images = list(photos())
    colours = {f"image_{key}": value for key, value in COLOURS.items()}
    vit = transformers.ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=12,
        id2label=LABELS,
    )
    convnext = transformers.ConvNextConfig(
        image_size=32, num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], id2label=LABELS
    )
    results = {
        "hf_vit": hugging_face(
            "hf_vit",
            transformers.ViTForImageClassification(vit),
            transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, **colours),
            images,
        ),
        "hf_convnext": hugging_face(
            "hf_convnext",
            transformers.ConvNextForImageClassification(convnext),
            transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875, **colours),
            images,
        ),
        "timm_vit": from_timm(
            "timm_vit",
            "vit_base_patch16_224",
            {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2},
            {"crop_pct": 0.9, "interpolation": "bicubic"},
            images,
        ),
        "timm_convnext": from_timm(
            "timm_convnext",
            "convnext_tiny",
            {"depths": [1, 1, 1, 1], "dims": [4, 4, 6, 8]},
            {"crop_pct": 0.95, "interpolation": "bilinear"},
            images,
        ),
    }
    expected = {}
    for name, (pixels, logits) in results.items():
        expected[f"{name}.pixels"] = pixels.permute(0, 2, 3, 1).contiguous().numpy()
        expected[f"{name}.logits"] = logits.detach().numpy()
    versions = {library.__name__: library.__version__ for library in (timm, torch, transformers)}
    save_file(expected, GOLDEN / "expected.safetensors", {"versions": json.dumps(versions)})
    with tempfile.TemporaryDirectory() as scratch:
        variants(images, Path(scratch))
        other_tensor_names(Path(scratch))


if __name__ == "__main__":
    main()
