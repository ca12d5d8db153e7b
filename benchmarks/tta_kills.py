"""Kills a service, and a run with --work, at random moments until each is through; then checks the rules."""

import collections
import hashlib
import json
import logging
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer
from PIL import Image

import accounting
import tta_jax
from _dp_io import cli
from _dp_nn import compile_cache
from tta_jax._commands.work_folder import WorkFolder
from tta_jax._live.learner import Learner

SETTINGS: dict[str, Any] = {
    "model": Path(__file__).parents[1] / "tests/tta_jax/restarts/data/model",
    "epsilon": 4,
    "ledger": "ledger",
    "budget": 4,
}

app = cli.new_app(__doc__)


def _log(ids: list[Any], state: tta_jax.AdapterState) -> None:
    """Notes what a sum holds and which key is drawn from. One write is whole or absent after a kill."""
    key = hashlib.sha256(np.asarray(state.mechanism.secret_noise_key).tobytes()).hexdigest()
    with Path("sums").open("ab", buffering=0) as file:
        file.write(json.dumps([ids, key]).encode() + b"\n")


def _serve() -> None:
    """The client sends everything again from the start, as one without a record of its own would."""
    learn = Learner._learn

    def spy(learner: Learner, window: Any, admitted: list[bool]) -> Any:
        _log([slot.id for slot, is_in in zip(window, admitted, strict=True) if is_in], learner.state)
        return learn(learner, window, admitted)

    with mock.patch.object(Learner, "_learn", spy), tta_jax.LiveAdapter("state", **SETTINGS) as live:
        paths = sorted(Path("photos").iterdir())
        for start in range(0, len(paths), 16):
            part = paths[start : start + 16]
            live.predict([path.read_bytes() for path in part], [path.name for path in part])


def _adapt() -> None:
    save = WorkFolder.save

    def spy(work: WorkFolder, state: tta_jax.AdapterState, predictions: Any, done: int) -> None:
        new = predictions[work.journal.progress["predictions"] :]
        save(work, state, predictions, done)
        _log([row.path for row in new], state)

    with mock.patch.object(WorkFolder, "save", spy):
        tta_jax.adapt_folder("photos", work="state", out="out", **SETTINGS)


def _child(job: Callable[[], None]) -> None:
    logging.getLogger("dp_jax").setLevel(logging.ERROR)
    compile_cache.enable()
    job()


def _until_through(job: Callable[[], None]) -> int:
    """The number of kills. Every third comes while the process starts, and the others while it learns."""
    for kills in range(1000):
        process = multiprocessing.get_context("fork").Process(
            target=_child, args=[job]
        )  # JAX has not started
        process.start()
        logged = Path("sums").stat().st_size
        while kills % 3 and process.is_alive() and Path("sums").stat().st_size == logged:
            process.join(0.01)
        process.join(random.uniform(0, 0.2 if kills % 3 else 3))
        process.kill()
        process.join()
        if process.exitcode == 0:
            return kills
        if process.exitcode != -9:
            raise ValueError(f"the run could not carry on after {kills} kills")
    raise ValueError("the run never got through")


@app.command()
def main(images: Annotated[int, typer.Option(min=64)] = 3000) -> None:
    rng = np.random.default_rng(0)
    for name, job in {"LiveAdapter": _serve, "--work": _adapt}.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Path("photos").mkdir()
            Path("sums").touch()
            for index in range(images):
                Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).save(f"photos/{index}.png")
            kills, ledger = _until_through(job), accounting.ledger_state("ledger")
            sums = [json.loads(line) for line in Path("sums").read_text().splitlines()]
            uses = collections.Counter(id_ for ids, _ in sums for id_ in ids)
            print(f"{name}: {kills} kills")
            print(f"  {len(uses)} of {images} images were in a sum, and none in over {max(uses.values())}")
            print(f"  {len(sums)} sums had {len({key for _, key in sums})} keys")
            print(f"  the ledger has {len(ledger['runs'])} run, and {ledger['records']} records")
            print(f"  the most that one has spent is epsilon {ledger['epsilon']:.4f}", flush=True)


if __name__ == "__main__":
    cli.run(app)
