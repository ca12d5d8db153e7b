"""The time of per-example clipping in this checkout, over its time in an earlier git revision.

Both are compiled in one process and called in turn, so that the machine's noise falls on both alike.
"""

import contextlib
import functools
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import flax.linen as nn
import jax
import numpy as np
import optax
import typer

from _dp_io import cli, messages

from harness import choices, tables
from races import inputs, training_losses

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("_dp_", "accounting", "dp_jax", "tta_jax")  # the prefixes of the modules to swap

Step = Callable[[], Any]
app = cli.new_app(__doc__)


class ConvNet(nn.Module):
    groups: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(32, (3, 3), strides=2)(images)
        for _ in range(2):
            x = nn.relu(nn.GroupNorm(4)(nn.Conv(32, (3, 3), feature_group_count=self.groups)(x)))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


def _training_job(model: str) -> tuple[Callable[..., jax.Array], Any, Any]:
    """One example's loss, the parameters, and a batch."""
    if model in ("MLP", "transformer"):
        return training_losses.loss, inputs.training_weights(model), inputs.training_batch(model)
    network, random = (
        ConvNet({"CNN": 1, "grouped CNN": 4, "depthwise CNN": 32}[model]),
        np.random.default_rng(0),
    )
    size = 16 if model == "grouped CNN" else 64  # a step can take many seconds in earlier revisions
    images, labels = random.standard_normal((size, 32, 32, 3), np.float32), random.integers(10, size=size)

    def loss(params: Any, example: Any) -> jax.Array:
        logits: Any = network.apply(params, example[0][None])
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], example[1])

    return loss, network.init(jax.random.key(0), images), (images, labels)


def _compiled(fn: Callable[..., Any], *arguments: Any) -> Step:
    arguments = jax.device_put(arguments)
    return functools.partial(jax.jit(fn).lower(*arguments).compile(), *arguments)


def _training_step(gradient: Callable[..., Any], noise: Any, params: Any, batch: Any) -> Step:
    tx = optax.chain(noise, optax.sgd(inputs.LEARNING_RATE))

    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(gradient(params, batch), state)
        return optax.apply_updates(params, updates), state

    return _compiled(step, params, tx.init(params), batch)


def clipped_sum_alone(model: str, microbatch_size: int | None) -> Step:
    dp_jax, (loss, params, batch) = importlib.import_module("dp_jax"), _training_job(model)
    clip = dp_jax.ClipOnly(clip_norm=1.0, batch_size=1)
    return _compiled(dp_jax.clipped_grad(loss, clip, microbatch_size=microbatch_size), params, batch)


def clean_batch(model: str, microbatch_size: int | None) -> Step:
    dp_jax, (loss, params, batch) = importlib.import_module("dp_jax"), _training_job(model)
    mechanism = dp_jax.Gaussian(clip_norm=1.0, noise_multiplier=1.0, batch_size=len(batch[0]))
    gradient = dp_jax.clipped_grad(loss, mechanism, microbatch_size=microbatch_size)
    return _training_step(gradient, dp_jax.private_mean(mechanism), params, batch)


def padded_batch(model: str, microbatch_size: int | None) -> Step:
    loss, params, batch = _training_job(model)
    data, size = jax.tree.map(lambda x: np.concatenate([x] * 10), batch), len(batch[0])
    privacy = {"adjacency": "add_remove", "epsilon": 1.0, "delta": 1e-5, "clip_norm": 1.0}
    plan = importlib.import_module("dp_jax").Plan(records=10 * size, batch_size=size, epochs=1, **privacy)
    gradient = plan.clipped_grad(loss, microbatch_size=microbatch_size)
    return _training_step(gradient, plan.private_mean(), params, next(plan.batches(data)))


def adaptation(model: str, microbatch_size: int | None) -> Step:
    tta_jax = importlib.import_module("tta_jax")
    if model == "ViT-B":
        classifier = tta_jax.load_classifier("google/vit-base-patch16-224")
        apply, params, images = classifier.apply, classifier.params, inputs.images(4)
    else:
        _, params, (images, _) = _training_job(model)
        apply = ConvNet(32 if model == "depthwise CNN" else 1).apply
    adapter = tta_jax.default_adapter(
        apply, epsilon=10, delta=1e-6, records=1024, classes=1000, microbatch_size=microbatch_size
    )
    return _compiled(adapter.step, params, adapter.init(params), images)


RACES: dict[str, Callable[[], Step]] = {
    f"{job.__name__.replace('_', ' ')}, {model}{f', microbatch {size}' if size else ''}": functools.partial(
        job, model, size
    )
    for job, model, size in (
        (clipped_sum_alone, "MLP", None),
        (clean_batch, "MLP", None),
        (clean_batch, "transformer", 32),
        (clean_batch, "CNN", None),
        (clean_batch, "grouped CNN", None),
        (clean_batch, "depthwise CNN", 8),
        (padded_batch, "MLP", None),
        (padded_batch, "transformer", 32),
        (padded_batch, "CNN", None),
        (adaptation, "ViT-B", 2),
        (adaptation, "CNN", None),
        (adaptation, "depthwise CNN", None),
        (adaptation, "depthwise CNN", 2),
    )
}


@contextlib.contextmanager
def imports_from(source: Path) -> Iterator[None]:
    """While it lasts, importing our packages gives those of `source`."""

    def unload() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(PACKAGES)}

    ours = unload()
    sys.path.insert(0, str(source))
    try:
        yield
    finally:
        sys.path.remove(str(source))
        unload()
        sys.modules.update(ours)


def race(ours: Step, theirs: Step, seconds: float) -> dict[str, str]:
    def timed(step: Step) -> float:
        start = time.perf_counter()
        jax.block_until_ready(step())
        return time.perf_counter() - start

    jax.block_until_ready((ours(), theirs()))
    pairs, end = list[tuple[float, float]](), time.perf_counter() + seconds
    while not pairs or time.perf_counter() < end:
        first, second, third, fourth = timed(ours), timed(theirs), timed(theirs), timed(ours)
        pairs.append(((first + fourth) / 2, (second + third) / 2))
    now, before = np.array(pairs).T
    low, ratio, high = np.quantile(now / before, [0.25, 0.5, 0.75])
    return {
        "ms before": f"{1e3 * np.median(before):.3g}",
        "ratio (quartiles)": f"{ratio:.3f} ({low:.2f} to {high:.2f})",
    }


@app.command()
def main(
    revision: Annotated[str, typer.Argument(help="A commit of this repository.")],
    name: Annotated[list[str] | None, typer.Option("--race", help="A row's name. By default, all.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="For each race.")] = 10,
) -> None:
    table = {}
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(
            ["git", "-C", CHECKOUT, "archive", revision], capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(scratch, filter="data")
        for chosen in messages.progress(choices.chosen(name, [*RACES]), "Racing"):
            with imports_from(Path(scratch)):
                theirs = RACES[chosen]()
            table[chosen] = race(RACES[chosen](), theirs, seconds)
    tables.show(f"This checkout's time over that of {revision}", table)


if __name__ == "__main__":
    cli.run(app)
