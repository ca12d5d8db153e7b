"""Which parameters adapt. The PyTorch models come from tests/oracles/make_tensor_names.py."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import tta_jax

LINES = (Path(__file__).parents[1] / "golden" / "tensor_names.jsonl").read_text().splitlines()
MODELS = {model["name"]: model for model in map(json.loads, LINES)}
LAYOUTS = {
    "dotted": lambda name: (name,),
    "slashed": lambda name: (name.replace(".", "/"),),
    "nested": lambda name: tuple(name.split(".")),
    "by layer": lambda name: tuple(name.rsplit(".", 1)),
}


def tree(shapes, layout="dotted"):
    zero = np.float32(0)
    return unflatten_dict(
        {LAYOUTS[layout](name): np.broadcast_to(zero, shape) for name, shape in shapes.items()}
    )


def chosen(params, **options):
    adapter = tta_jax.adapter(None, tta_jax.tent(), optax.sgd(1.0), privacy=None, **options)
    return adapter.trainable_paths(params)


def default(apply_fn, classes, **options):
    return tta_jax.default_adapter(
        apply_fn, epsilon=10.0, delta=1e-6, records=640, classes=classes, **options
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_the_default_is_the_parameters_of_pytorchs_normalisation_modules(name, layout):
    model = MODELS[name]
    assert chosen(tree(model["shapes"], layout)) == sorted(map(LAYOUTS[layout], model["norms"]))


def test_resnet_18_has_forty_with_those_of_its_shortcuts():
    paths = chosen(tree(MODELS["torchvision resnet18"]["shapes"]))
    assert (len(paths), sum("downsample.1" in name for (name,) in paths)) == (40, 6)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"weight": [4], "running_mean": [4], "running_var": [4]}, ["weight"]),
        ({"gamma": [4], "beta": [4], "moving_mean": [4], "moving_variance": [4]}, ["beta", "gamma"]),
        ({"weight": [4]}, []),  # a PReLU
        ({"gamma": [4]}, []),  # a layer scale
        ({"weight": [4], "bias": []}, []),  # a dense layer with one output
        ({"weight": [4, 4], "bias": [4]}, []),
    ],
)
def test_a_layer_without_a_telling_name_is_known_by_its_contents(layer, expected):
    shapes = {f"0.{role}": shape for role, shape in layer.items()} | {"norm.weight": [4]}
    assert chosen(tree(shapes, "nested")) == [*(("0", role) for role in expected), ("norm", "weight")]


def test_a_flat_dictionary_has_a_head_and_biases_too():
    shapes = {"stem.weight": [6, 8], "stem.bias": [6], "fc.weight": [4, 6], "fc.bias": [4]}
    assert default(None, 1000).trainable_paths(tree(shapes)) == [("fc.bias",), ("stem.bias",)]
    shapes |= {"bn.weight": [6]}
    assert default(None, 4).trainable_paths(tree(shapes)) == [("bn.weight",), ("fc.bias",)]


def test_the_listed_paths_are_those_that_move_and_trainable_accepts_them(tiny):
    adapter = default(tiny.apply, 4, balanced=True, insecure_seed=0)
    paths = adapter.trainable_paths(tiny.params)
    assert paths == [("head", "bias"), ("norm", "bias"), ("norm", "scale")]
    state, _ = jax.jit(adapter.step)(tiny.params, adapter.init(tiny.params), tiny.images(128))
    source, merged = flatten_dict(tiny.params), flatten_dict(adapter.merge(tiny.params, state))
    assert [path for path in source if (merged[path] != source[path]).any()] == paths
    assert chosen(tiny.params, trainable=lambda path: path in paths[:2]) == paths[:2]


@pytest.mark.parametrize("records", [200, 5000])
def test_with_batch_norm_the_default_weights_each_clipped_gradient_by_confidence(records):
    def summed(extra, logit):
        params = {"norm": {"scale": np.ones(2, np.float32), **extra}}
        state = adapter.init(params)
        total = step(params, state, np.float32([[logit, 0]]))[0].window.secret_window_sum
        return optax.tree.norm(getattr(total, "gradient", total))

    adapter = tta_jax.default_adapter(
        lambda params, x: x * params["norm"]["scale"], epsilon=10.0, delta=1e-6, records=records, classes=2
    )
    step = jax.jit(adapter.step)
    for probability, weight in [(0.7, 0.25), (0.95, 1.0)]:
        logit = np.log(probability / (1 - probability))
        assert summed({"var": np.ones(2)}, logit) / summed({}, logit) == pytest.approx(weight, rel=1e-3)
