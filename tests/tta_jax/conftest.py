import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file


@pytest.fixture(scope="session")
def golden():
    """Tiny checkpoints and expected values, from tests/oracles/make_classifier_golden.py."""
    return Path(__file__).parent / "golden"


@pytest.fixture(scope="session")
def shallow_vit(golden, tmp_path_factory):
    """The golden ViT cut to one block, which compiles sooner. For tests of what surrounds the model."""
    folder = shutil.copytree(golden / "hf_vit", tmp_path_factory.mktemp("models") / "shallow_vit")
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    tensors = load_file(weights)
    save_file(
        {name: tensors[name] for name in tensors if ".layer." not in name or ".layer.0." in name}, weights
    )
    return folder


@pytest.fixture
def photos(tmp_path):
    """Ten different photos in three class folders, named as the golden models' labels."""
    rng = np.random.default_rng(0)
    for i in range(10):
        path = tmp_path / "photos" / ["cat", "hound", "2"][i % 3] / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((20, 20)).save(path)
    return tmp_path / "photos"


class Tiny:
    """A classifier of 4x4 images into four classes: a layer norm between two dense layers."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.params = jax.tree.map(
            jnp.float32,
            {
                "stem": {"kernel": rng.normal(size=(16, 6))},
                "norm": {"scale": np.ones(6), "bias": np.zeros(6)},
                "head": {"kernel": 1.5 * rng.normal(size=(6, 4)), "bias": rng.normal(size=4)},
            },
        )

    @staticmethod
    def apply(params, images):
        x = jax.nn.standardize(images.reshape(-1, 16) @ params["stem"]["kernel"], algorithm="stable")
        x = x * params["norm"]["scale"] + params["norm"]["bias"]
        return x @ params["head"]["kernel"] + params["head"]["bias"]

    @staticmethod
    def images(*shape, seed=1):
        return np.random.default_rng(seed).normal(size=(*shape, 4, 4, 1)).astype(np.float32)


@pytest.fixture
def tiny():
    return Tiny()


class Tokens(Tiny):
    """A classifier into 48 classes that takes an image's rows as tokens, through three layer norms."""

    def __init__(self):
        rng = np.random.default_rng(0)
        norms = {f"norm{i}": {"scale": np.ones(4), "bias": rng.normal(size=4) / 4} for i in range(3)}
        weights = {"mix": rng.normal(size=(3, 4, 4)), "head": {"kernel": rng.normal(size=(16, 48))}}
        self.params = jax.tree.map(jnp.float32, norms | weights)

    @staticmethod
    def apply(params, images):
        x = images[..., 0]
        for i, mix in enumerate(params["mix"]):
            norm = params[f"norm{i}"]
            x = jax.nn.standardize(x @ mix, algorithm="stable") * norm["scale"] + norm["bias"]
        return x.reshape(-1, 16) @ params["head"]["kernel"]


@pytest.fixture
def tokens():
    return Tokens()


@pytest.fixture
def onnx_model(tmp_path):
    """Writes a graph, given in ONNX's text form, with random weights of the given shapes."""
    import onnx

    def write(text, name="model.onnx", dtype=np.float32, **shapes):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
        rng = np.random.default_rng(0)
        for weight, shape in shapes.items():
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(rng.normal(size=shape).astype(dtype), weight)
            )
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        onnx.save(model, path)
        return path

    return write
