"""The tests of clipping, isolation and noise on JAX's default device, then the races with random weights.

It needs no network. It leaves out the peers that are not installed, and whatever its time does not allow.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import typer

from _dp_io import cli, files

from races import timing

CHECKOUT = Path(__file__).parents[1]
TESTS = (
    *(
        f"tests/dp_jax/gradients/test_{name}.py"
        for name in ("clipping", "factored", "isolation", "planted_leaks")
    ),
    "tests/dp_jax/random/test_noise.py",
    "tests/dp_jax/mechanism/test_transforms.py",
    "tests/tta_jax/core/test_isolation.py",
    "tests/tta_jax/core/test_sensitivity.py",
)
# Most tests compare with exact values, so their models multiply in full float32. The tests of the bound
# run again at the device's default precision, as a user's model does.
_OF_THE_BOUND = "clip_norm"
RACES = ("vit", "vit-mixed", "noise", "lora", "resnet", "training", "mobilenet", "vit-graph")
SMALL_RACES = ("vit", "noise")
_MOST_TEST_PROCESSES = 8
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # so that several processes can share a GPU
}

app = cli.new_app(__doc__)


def run_until(
    deadline: float, *arguments: object, **variables: str
) -> subprocess.CompletedProcess[str] | None:
    """Runs Python in the checkout. At the deadline, it is killed with its workers, and the result is None."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        cwd=CHECKOUT,
        env=os.environ | _ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def run_tests(deadline: float, selection: tuple[str, ...], platform: str, precision: str) -> dict[str, Any]:
    workers = 0 if platform == "tpu" else min(_MOST_TEST_PROCESSES, os.cpu_count() or 1)  # a TPU has one user
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "tests.xml")
        command = ("-m", "pytest", "-n", workers, f"--junitxml={report}")
        done = run_until(deadline, *command, *selection, JAX_DEFAULT_MATMUL_PRECISION=precision)
        if done is None:
            return {"outcome": "out of time"}
        if not report.exists():
            return {"outcome": "failed", "error": done.stderr.strip()}
        cases = [*ElementTree.parse(report).iter("testcase")]
    failures = {
        f"{case.get('classname')}::{case.get('name')}": fault.get("message")
        for case in cases
        for fault in (*case.iter("failure"), *case.iter("error"))
    }
    return {"outcome": "failed" if done.returncode else "passed", "count": len(cases), "failures": failures}


def run_race(deadline: float, name: str, small: bool) -> dict[str, Any]:
    size = ("--random-vit", 2, "--batch", 2, "--rounds", 1) if small else ("--random-vit", 12)
    done = run_until(deadline, "benchmarks/speed.py", "--race", name, "--json", *size)
    if done is None:
        return {"outcome": "out of time"}
    if done.returncode:
        return {"outcome": "failed", "error": done.stderr.strip().rpartition("\n")[2]}
    return {"outcome": "finished", "results": json.loads(done.stdout)["races"]}


@app.command()
def main(
    out: Annotated[Path, typer.Option(help="A new JSON file.")] = Path("accelerator-check.json"),
    minutes: Annotated[float, typer.Option(min=0, help="After this, whatever is left is skipped.")] = 7.5,
    small: Annotated[bool, typer.Option("--small", help="Two races at a size that suits a CPU.")] = False,
) -> None:
    files.require_new(out)
    deadline, (platform, device) = time.monotonic() + 60 * minutes, timing.device()
    tests, races = {}, {}
    for precision, selection in {"default": (*TESTS, "-k", _OF_THE_BOUND), "highest": TESTS}.items():
        tests[precision] = run_tests(deadline, selection, platform, precision)
        print(f"The tests on {device} at {precision} precision: {tests[precision]['outcome']}.", flush=True)
    for name in SMALL_RACES if small else RACES:
        races[name] = run_race(deadline, name, small)
        print(f"The race {name}: {races[name]['outcome']}.", flush=True)
    with files.staged(out) as draft:
        files.write_json(
            draft, {"version": 1, "platform": platform, "device": device, "tests": tests, "races": races}
        )
    print(f"Wrote {out}.")
    passed = all(each["outcome"] == "passed" for each in tests.values())
    if not passed or any(race["outcome"] == "failed" for race in races.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    cli.run(app)
