"""The time and peak memory of `nvdp release` on a Parquet file of random vectors, in one row group."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from _dp_io import cli

from harness import tables

WIDTH = 384

app = cli.new_app(__doc__)


def write(path: Path, rows: int) -> None:
    vectors = np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32)
    column = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * WIDTH, vectors.ravel())
    pq.write_table(pa.table({"embedding": column, "label": vectors[:, 0] > 0}), path, row_group_size=rows)


def written(path: Path, rows: int) -> Path:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    (writer := multiprocessing.get_context("spawn").Process(target=write, args=(path, rows))).start()
    writer.join()
    return path


def nvdp(*arguments: object) -> dict[str, str]:
    start = time.perf_counter()
    command = [sys.executable, "-c", "from nvdp_jax._cli import main; main()", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise ValueError(f"nvdp {arguments[0]} failed")
    return {
        "seconds": f"{time.perf_counter() - start:.0f}",
        "CPU seconds": f"{usage.ru_utime + usage.ru_stime:.0f}",
        "peak MB": f"{usage.ru_maxrss / 1024:.0f}",
    }


@app.command()
def main(
    most: Annotated[int, typer.Option("--rows", min=4, help="In the largest file.")] = 1_000_000,
) -> None:
    table = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training = written(folder / "training.parquet", 2000)
        nvdp("train", training, "--release-epsilon", 8, "--out", folder / "default")
        nvdp("train", training, "--release-epsilon", 8, "--task-agnostic", "--out", folder / "task-agnostic")
        for rows in (most // 4, most // 2, most):
            data = written(folder / "rows.parquet", rows)
            for model in ("default", "task-agnostic"):
                out = folder / f"{model}-{rows}.safetensors"
                table[f"{model}, {rows:,} rows"] = nvdp(
                    "release", data, "--model", folder / model, "--shuffle", "--out", out
                )
    tables.show(f"Vectors of {WIDTH} values, shuffled", table)


if __name__ == "__main__":
    cli.run(app)
