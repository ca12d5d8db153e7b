"""Each run is killed a little later than the last, and is also the rerun of the one before."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import accounting
import nvdp_jax._cli
import tta_jax._cli
from _dp_io import cli
from accounting._ledger import store

TESTS = Path(__file__).parent
GOLDEN, NVDP = TESTS / "tta_jax" / "golden", TESTS / "nvdp_jax" / "data"
# The budgets pay for two runs, and not for three.
COMMANDS = {
    "adapt": (
        tta_jax._cli.main,
        ["images", "--model", GOLDEN / "hf_vit", "--epsilon", 10, "--budget", 16, "--no-verdict"],
    ),
    "release": (
        nvdp_jax._cli.main,
        ["notes.csv", "--model", NVDP / "model_v1_cap", "--id-column", "id", "--budget", 60],
    ),
}
POINTS = ["within the charge", "before the output is renamed", "after that"]


def arguments(command):
    return [command, *map(str, COMMANDS[command][1]), "--ledger", "ledger", "--out", "out"]


def run_until_killed(command, point):
    def kill(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_on_rename(event, paths):
        if event in ("os.rename", "os.link") and Path(paths[1]).absolute() == Path("out").absolute():
            kill()

    commit = store.Book.commit
    if point == POINTS[0]:
        store.Book.commit = lambda book: kill() if book.runs() else commit(book)
    elif point == POINTS[1]:
        sys.addaudithook(kill_on_rename)
    cli.report, sys.argv = kill, ["command", *arguments(command)]
    COMMANDS[command][0]()


@pytest.fixture(scope="module")
def wreckage(tmp_path_factory):
    """For each command and point, a copy of the working folder as the kill left it."""
    root = tmp_path_factory.mktemp("killed")
    for command in COMMANDS:
        (root / command / "images").mkdir(parents=True)
        shutil.copy(GOLDEN / "tall.png", root / command / "images")
        (root / command / "notes.csv").write_text("id,sentence\n1,good\n2,bad\n")
    # A rerun loads the programs that the killed run compiled, as it does for users.
    cache = {"JAX_COMPILATION_CACHE_DIR": root / "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    # Without -P, the test folders beside this file would hide the packages of the same names.
    script = [sys.executable, "-P", __file__]
    done = subprocess.run(script, cwd=root, env=os.environ | cache, capture_output=True, text=True)
    assert done.stdout.strip() == json.dumps([-signal.SIGKILL] * 2 * len(POINTS)), done.stderr
    return root


@pytest.mark.parametrize("command", COMMANDS)
def test_a_killed_run_neither_escapes_a_charge_nor_leaves_its_noise_to_the_next(
    wreckage, run_command, monkeypatch, command
):
    assert (wreckage / f"{command} {POINTS[0]}" / "ledger-journal").exists()
    pattern = "**/out/model.safetensors" if command == "adapt" else "**/out"
    for point, charges in zip(POINTS, [0, 1, 2], strict=True):
        monkeypatch.chdir(wreckage / f"{command} {point}")
        assert len(accounting.ledger_state("ledger")["runs"]) == charges
        outputs = list(Path().glob(pattern))  # hidden drafts count too
        assert len(outputs) == charges
        assert Path("out").exists() == (point == POINTS[-1])
    first, second = map(load_file, outputs)
    assert any(np.any(first[name] != second[name]) for name in first)
    refused = run_command(COMMANDS[command][0], *arguments(command), "--out", "third")
    assert (refused.status, "cannot afford" in refused.err) == (2, True)


if __name__ == "__main__":
    # The commands load these on first use, which would import JAX and Flax again in every child.
    from nvdp_jax import Model  # noqa: F401
    from tta_jax import adapt_folder  # noqa: F401

    statuses = []
    for name in COMMANDS:
        for stage in POINTS:
            if not (child := os.fork()):  # safe, since JAX has not started
                os.chdir(name)
                run_until_killed(name, stage)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            shutil.copytree(name, f"{name} {stage}")
    print(json.dumps(statuses))
