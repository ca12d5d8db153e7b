"""Time and peak memory of `dp-tta adapt` and `nvdp release` as the number of records grows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from _dp_io import cli, messages

from harness import tables

app = cli.new_app(__doc__)

# The tests' models have random weights and are so small that what grows with the records stands out.
_TESTS = Path(__file__).parents[1] / "tests"
_SIZES = (1_000, 2_000, 10_000, 20_000)
_WORDS = (
    "the",
    "a",
    "film",
    "plot",
    "cast",
    "is",
    "was",
    "and",
    "not",
    "very",
    "good",
    "bad",
    "dull",
    "fine",
)


@app.command()
def main(
    sizes: Annotated[list[int] | None, typer.Option("--records", min=1, help="Repeat for several.")] = None,
    model: Annotated[str, typer.Option(help="A classifier.")] = str(_TESTS / "tta_jax/golden/hf_vit"),
    encoder: Annotated[str, typer.Option(help="A text encoder.")] = str(_TESTS / "nvdp_jax/data/bert"),
    side: Annotated[int, typer.Option(min=1, help="Of the generated images, in pixels.")] = 32,
    ledger: Annotated[bool, typer.Option("--ledger", help="Give each run a new ledger.")] = False,
) -> None:
    """Runs each command in a new process, with start-up and compilation, on generated images and texts."""
    found: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        images, texts, sender = work / "images", work / "texts.csv", work / "sender"
        _write_texts(texts, 100)
        _measure("nvdp_jax", "train", texts, "--encoder", encoder, "--release-epsilon", 8, "--out", sender)
        for size in messages.progress(sorted({*(sizes or _SIZES)}), "Measuring"):
            _add_images(images, size, side)
            _write_texts(texts, size)
            runs = {
                "adapt": ["tta_jax", "adapt", images, "--model", model, "--epsilon", 10, "--no-verdict"],
                "release": ["nvdp_jax", "release", texts, "--model", sender, *["--id-column", "id"] * ledger],
            }
            row = found[f"{size:,} records"] = {}
            for name, arguments in runs.items():
                out = work / f"{name}-{size}"
                budget = ["--ledger", out.with_suffix(".sqlite"), "--budget", 20] * ledger
                figures = _measure(*arguments, *budget, "--out", out)
                row |= {f"`{name}`, {unit}": text for unit, text in figures.items()}
    tables.show("Time and peak memory", found)


def _add_images(folder: Path, count: int, side: int) -> None:
    folder.mkdir(exist_ok=True)
    for index in range(sum(1 for _ in folder.iterdir()), count):
        pixels = np.random.default_rng(index).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")


def _write_texts(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    texts = (" ".join(rng.choice(_WORDS, rng.integers(8, 23))) for _ in range(count))
    path.write_text("id,text,label\n" + "".join(f"{i},{text},{i % 2}\n" for i, text in enumerate(texts)))


def _measure(*command: object) -> dict[str, str]:
    """Runs a package's command. This process never imports JAX, since a child starts with its peak."""
    package, *arguments = map(str, command)
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", f"from {package}._cli import main; main()", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": ""},
        text=True,
    ) as child:
        errors = child.stderr.read() if child.stderr else ""
        _, status, used = os.wait4(child.pid, 0)
    if status:
        raise ValueError(f"{arguments[0]} failed: {errors[-1000:]}")
    return {
        "s": f"{time.perf_counter() - start:.1f}",
        "CPU s": f"{used.ru_utime + used.ru_stime:.1f}",
        "MB": f"{used.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e6:.0f}",
    }


if __name__ == "__main__":
    cli.run(app)
