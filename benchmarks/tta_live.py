"""`LiveAdapter` on a small model and shifted Fashion-MNIST: the cost of restarts, latency and memory."""

import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from PIL import Image

import tta_jax
from _dp_io import cli, messages
from _dp_nn import compile_cache
from _dp_nn.tensor_map import TensorMap
from tta_jax._commands import predicting
from tta_jax.models._flax_network import FlaxNetwork
from tta_jax.models._preprocessing import Preprocessing

from harness import result_cache, tables
from sources import fashion_mnist

LENGTH, LIFE = 3200, 100

Data = Annotated[Path, typer.Option(help="Fashion-MNIST's folder.")]
Out = Annotated[Path, typer.Option(help="For the trained model and finished runs.")]

app = cli.new_app(__doc__)


def small_classifier(data: Path, out: Path) -> tta_jax.Classifier:
    params = fashion_mnist.trained("convnext", data, out)
    return tta_jax.Classifier(
        FlaxNetwork(fashion_mnist.MODELS["convnext"], TensorMap({}), params, (28, 28, 1)),
        preprocessing=Preprocessing(
            shape=(28, 28), channels=1, resize=None, resample=0, rescale=2 / 255, mean=1, std=1
        ),
        labels=[str(label) for label in range(10)],
        multi_label=False,
        write=lambda *_: None,
    )


def shifted(data: Path, shift: str, count: int) -> tuple[list[Image.Image], np.ndarray]:
    images, labels = fashion_mnist.load(data, "score")
    pixels = fashion_mnist.SHIFTS["score"][shift](images[:count], np.random.default_rng(0))
    return [Image.fromarray(x) for x in np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8)], labels[:count]


@app.command()
def restarts(
    shift: Annotated[list[str] | None, typer.Option(help="A scored shift; by default, all.")] = None,
    epsilon: float = 4.0,
    data: Data = fashion_mnist.DEBIAN_FOLDER,
    out: Out = Path("runs/tta_small"),
) -> None:
    """Online accuracy over the second half of a stream: unbroken, and closed every 100 images. It resumes."""
    compile_cache.enable()
    classifier, table = small_classifier(data, out), {}
    for name in shift or fashion_mnist.SHIFTS["score"]:
        images, labels = shifted(data, name, LENGTH)

        def accuracy(life: int, images: list[Image.Image] = images, labels: np.ndarray = labels) -> float:
            predicted = []
            with tempfile.TemporaryDirectory() as folder:
                for first in messages.progress(range(0, LENGTH, life), f"Lives of {life}"):
                    with tta_jax.LiveAdapter(folder, model=classifier, epsilon=epsilon) as live:
                        for start in range(first, first + life, 4):
                            predicted += [row.class_index for row in live.predict(images[start : start + 4])]
            return 100 * float(np.mean((np.array(predicted) == labels)[LENGTH // 2 :]))

        logits = jax.jit(classifier.apply)(classifier.params, np.stack([*map(classifier.preprocess, images)]))
        table[name] = {"unadapted": [100 * float(np.mean((logits.argmax(axis=1) == labels)[LENGTH // 2 :]))]}
        for column, life in {"unbroken": LENGTH, f"closed every {LIFE}": LIFE}.items():
            key = "live", name, epsilon, life
            table[name][column] = [result_cache.remembered(out, key, lambda life=life: accuracy(life))]  # type: ignore[misc]
    table["mean"] = {
        column: [float(np.mean([row[column] for row in table.values()]))] for column in table[name]
    }
    tables.show(f"Accuracy at epsilon {epsilon:g}, %", table)


@app.command()
def latency(
    count: Annotated[int, typer.Option(min=5000, help="Images, one to a call.")] = 50_000,
    data: Data = fashion_mnist.DEBIAN_FOLDER,
    out: Out = Path("runs/tta_small"),
) -> None:
    """The time of a call against plain prediction, back to back and with pauses; and the peak memory."""
    classifier, (images, _) = small_classifier(data, out), shifted(data, "contrast", 5000)
    apply, table, peaks = jax.jit(classifier.apply), {}, {}

    def plain(index: int) -> Any:
        logits = apply(classifier.params, classifier.preprocess(images[index % len(images)])[None])
        return list(predicting.from_logits(["image"], np.ones(1, bool), logits, classifier))

    def timed(call: Callable[[int], Any], indices: range, pause: float) -> list[float]:
        seconds = []
        for index in indices:
            start = time.perf_counter()
            call(index)
            seconds.append(time.perf_counter() - start)
            time.sleep(pause)
        return seconds

    with (
        tempfile.TemporaryDirectory() as folder,
        tta_jax.LiveAdapter(folder, model=classifier, epsilon=4) as live,
    ):

        def adapting(index: int) -> Any:
            return live.predict([images[index % len(images)]], [index])

        timed(plain, range(10), 0), timed(adapting, range(-512, 0), 0)  # compiles
        for name, indices, pause in [
            ("back to back", range(count), 0),
            ("5 ms apart", range(count, count + 5000), 0.005),
        ]:
            seconds: dict[str, list[float]] = {"plain": [], "live": []}
            for start in messages.progress(indices[::1000], name):
                seconds["live"] += timed(adapting, range(start, start + 1000), pause)
                live._thread.submit(int).result()  # so that the learner does not slow the plain calls
                seconds["plain"] += timed(plain, range(200), pause)
                peaks[start + 1000] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            for kind, values in seconds.items():
                median, high = 1000 * np.quantile(values, [0.5, 0.99])
                ratio = np.median(values) / np.median(seconds["plain"])
                table[f"{kind}, {name}"] = {
                    "median, ms": f"{median:.2f}",
                    "over plain": f"{ratio:.2f}",
                    "99th percentile, ms": f"{high:.1f}",
                }
    tables.show("One image a call", table)
    print(
        f"\nPeak memory: {peaks[5000]:.0f} MB after 5,000 images, and {max(peaks.values()):.0f} MB at the end"
    )


if __name__ == "__main__":
    cli.run(app)
