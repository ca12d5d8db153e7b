"""Our contestants in adaptation: bare steps, and the whole command."""

import contextlib
import itertools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from PIL import Image

import dp_jax
import tta_jax
from _dp_io import checkpoints, files
from _dp_nn import tensor_map
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax._commands.method_names import METHODS
from tta_jax._core import parameters
from tta_jax._images import batching
from tta_jax.models import _registry
from tta_jax.models._architectures.vit import ViT
from tta_jax.models._architectures.vit_checkpoint import VIT

from races import inputs
from races.timing import Runner


def products(precision: str) -> Runner:
    rows, inner, columns = inputs.PRODUCT
    a, b = jnp.ones((rows, inner), precision), jnp.ones((inner, columns), precision)
    dot = jax.jit(
        lambda a, b, _: jnp.dot(a, b, preferred_element_type=jnp.float32), donate_argnums=2, keep_unused=True
    )
    last = [jnp.zeros((rows, columns))]  # its memory is used again
    return Runner(
        lambda: last.append(dot(a, b, last.pop()).block_until_ready()), flops=2 * rows * inner * columns
    )


def _vit_flops(vit: ViT, tokens: int) -> float:
    """What one image's Tent gradient needs. No weight has a gradient, and the last block is spared."""
    width = vit.width
    dense = 2 * 2 * width * (4 * width + 2 * vit.hidden)  # for each token, forwards and backwards
    attention = 3 * 2 * 2 * width * tokens
    return ((vit.depth - 1) * tokens + 1) * (dense + attention) + 2 * (tokens - 1) * width * 3 * vit.patch**2


def _stepping(adapter: Any, classifier: Any, precision: str, batch: int, steps: int = 1) -> Runner:
    params, images = classifier._network.in_precision(precision), jnp.asarray(inputs.images(batch))
    states, step = [adapter.init(params)], jax.jit(adapter.step)

    def run() -> None:
        for _ in range(steps):
            states.append(jax.block_until_ready(step(params, states.pop(), images))[0])

    def result() -> np.ndarray:
        source = parameters.by_name(params)
        return inputs.update((np.asarray(source[n]), np.asarray(x)) for n, x in states[0].adapted.items())

    module = getattr(classifier._network, "module", None)
    flops = isinstance(module, ViT) and steps * batch * _vit_flops(module, params["positions"].shape[1])
    return Runner(run, result, flops or None)


def write_vit(folder: str, blocks: int) -> Runner:
    """ViT-B/16 with random weights and this many blocks, as transformers saves it."""
    config = {**inputs.VIT_BASE, "num_hidden_layers": blocks, "id2label": {i: str(i) for i in range(1000)}}
    Path(folder).mkdir()
    files.write_json(Path(folder, checkpoints.CONFIG), config)
    files.write_json(Path(folder, "preprocessor_config.json"), {"image_processor_type": "ViTImageProcessor"})
    blueprint = VIT.from_transformers(files.read_json(Path(folder, checkpoints.CONFIG)), Path(folder))
    shapes = traverse_util.flatten_dict(tensor_map.param_shapes(blueprint.module, inputs.images(1)), sep="/")
    weights = inputs.random_weights({name: leaf.shape for name, leaf in shapes.items()})
    tensors = blueprint.tensor_maps[0].dump(traverse_util.unflatten_dict(weights, sep="/"))
    checkpoints.write_tensors(Path(folder, checkpoints.WEIGHTS), tensors, {"format": "pt"})
    return Runner(lambda: None)


def _load(model: str, as_graph: bool) -> tta_jax.Classifier:
    """With `as_graph`, even a model that we have a tuned module for is exported."""
    with (
        mock.patch.object(_registry, "blueprint", return_value=None) if as_graph else contextlib.nullcontext()
    ):
        return tta_jax.load_classifier(model)


def default(
    model: str, batch: int, precision: str, approximate: bool = False, as_graph: bool = False
) -> Runner:
    """The commands' adapter at epsilon 10. It updates once in 64 records, which costs next to nothing."""
    classifier = _load(model, as_graph)
    options = AdaptOptions(epsilon=10, no_verdict=True, approximate_gradients=approximate)
    return _stepping(options.adapter_for(classifier, 1024), classifier, precision, batch)._replace(flops=None)


def method(model: str, batch: int, precision: str, private: bool, name: str = "tent") -> Runner:
    classifier = tta_jax.load_classifier(model)
    privacy = dp_jax.Gaussian(
        clip_norm=inputs.CLIP_NORM, noise_multiplier=inputs.NOISE_MULTIPLIER, batch_size=batch
    )
    adapter = tta_jax.adapter(
        classifier.apply,
        METHODS[name](),
        optax.sgd(inputs.LEARNING_RATE),
        privacy=privacy if private else None,
        microbatch_size=batching.microbatch_size(classifier),
    )
    return _stepping(adapter, classifier, precision, batch)


def bare_steps(model: str, records: int) -> Runner:
    classifier, settings = tta_jax.load_classifier(model), AdaptOptions(epsilon=10, no_verdict=True)
    adapter, size = settings.adapter_for(classifier, records), settings.batch_size
    return _stepping(adapter, classifier, settings.precision, size, -(-records // size))


def command(model: str, records: int, scratch: str, cache: str = "", **settings: Any) -> Runner:
    """`dp-tta adapt` from loading the model to saving it, on JPEGs of a usual ImageNet size."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    folder, rng, runs = Path(tempfile.mkdtemp(dir=scratch)), np.random.default_rng(0), itertools.count()
    (folder / "images").mkdir()
    for index in range(records):
        blotches = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
        blotches.resize((500, 375)).save(folder / "images" / f"{index}.jpg", quality=90)
    return Runner(
        lambda: tta_jax.adapt_folder(
            folder / "images",
            model=model,
            out=folder / f"out{next(runs)}",
            epsilon=10,
            no_verdict=True,
            **settings,
        )
    )
