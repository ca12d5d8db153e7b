"""DP-SGD on Fashion-MNIST under add/remove, by a `Plan` and by Opacus, from the same start and settings."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import optax
import typer

import dp_jax
from _dp_io import cli, extras, messages

from harness import tables
from sources import fashion_mnist

DELTA, BATCH_SIZE, CLIP_NORM, RATE, MOMENTUM, HIDDEN = 1e-5, 600, 1.0, 0.2, 0.9, 48

Data = tuple[np.ndarray, np.ndarray]

app = cli.new_app(__doc__)


def start(seed: int) -> list[np.ndarray]:
    """Each layer's kernel and bias."""
    random, sizes = np.random.default_rng(seed), ((784, HIDDEN), (HIDDEN, 10))
    layers = ((random.normal(size=size) / np.sqrt(size[0]), np.zeros(size[1])) for size in sizes)
    return [array.astype(np.float32) for layer in layers for array in layer]


def logits(params: Any, images: Any) -> jax.Array:
    return jax.nn.tanh(images @ params[0] + params[1]) @ params[2] + params[3]


def ours(params: Any, data: Data, epsilon: float, epochs: int) -> tuple[Any, float, float]:
    """The trained parameters, the noise multiplier and the epsilon reported."""
    plan = dp_jax.Plan(
        records=len(data[0]),
        batch_size=BATCH_SIZE,
        epochs=epochs,
        adjacency="add_remove",
        epsilon=epsilon,
        delta=DELTA,
        clip_norm=CLIP_NORM,
    )

    def loss(params: Any, example: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, example[0]), example[1])

    grad = plan.clipped_grad(loss, microbatch_size=16)
    tx = optax.chain(plan.private_mean(), optax.sgd(RATE, MOMENTUM))

    @jax.jit
    def step(params: Any, state: Any, batch: dp_jax.Batch) -> Any:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in messages.progress(plan.batches(data), "dp-jax", total=plan.steps):
        params, state = step(params, state, batch)
    return params, plan.noise_multiplier, plan.spent()


def opacus(params: Any, data: Data, epsilon: float, epochs: int) -> tuple[Any, float, float]:
    torch, library = (
        extras.load(name, extra="oracles", needed_for="the peer") for name in ("torch", "opacus")
    )
    model = torch.nn.Sequential(torch.nn.Linear(784, HIDDEN), torch.nn.Tanh(), torch.nn.Linear(HIDDEN, 10))
    for tensor, array in zip(model.parameters(), params, strict=True):
        tensor.data = torch.tensor(array.T.copy())
    rows = torch.utils.data.TensorDataset(torch.tensor(data[0]), torch.tensor(data[1]).long())
    with warnings.catch_warnings(action="ignore"):
        engine = library.PrivacyEngine()
        model, optimizer, loader = engine.make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), RATE, MOMENTUM),
            data_loader=torch.utils.data.DataLoader(rows, BATCH_SIZE),
            target_epsilon=epsilon,
            target_delta=DELTA,
            epochs=epochs,
            max_grad_norm=CLIP_NORM,
        )
        for _ in messages.progress(range(epochs), "Opacus"):
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        trained = [tensor.detach().numpy().T for tensor in model.parameters()]
        return trained, optimizer.noise_multiplier, engine.get_epsilon(DELTA)


@app.command()
def main(
    folder: Annotated[Path, typer.Argument(help="Fashion-MNIST's four files.")] = fashion_mnist.DEBIAN_FOLDER,
    epsilon: float = 3.0,
    epochs: Annotated[int, typer.Option(min=1)] = 4,
    runs: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    (images, labels), (test_images, test_labels) = (
        (2 * images.reshape(-1, 784) - 1, labels)
        for images, labels in (
            fashion_mnist.load(folder, part) for part in ("official train", "official test")
        )
    )
    table: dict[str, dict[str, tables.Cell | str]] = {}
    for name, train in {"dp-jax": ours, "Opacus": opacus}.items():
        results = [train(start(seed), (images, labels), epsilon, epochs) for seed in range(runs)]
        table[name] = {
            "accuracy": [
                100 * np.mean(logits(p, test_images).argmax(1) == test_labels) for p, _, _ in results
            ],
            "noise multiplier": f"{results[0][1]:.4f}",
            "epsilon reported": f"{results[0][2]:.3f}",
        }
    tables.show(f"Fashion-MNIST at epsilon {epsilon:g}, over {runs} runs", table)


if __name__ == "__main__":
    cli.run(app)
