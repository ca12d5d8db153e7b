"""Each command that writes is stopped part-way, by a kill or by a full disk."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import accounting._cli
import nvdp_jax._cli
import tta_jax._cli
from _dp_io import files

TESTS = Path(__file__).parent
MAINS = {"dp-account": accounting._cli.main, "dp-tta": tta_jax._cli.main, "nvdp": nvdp_jax._cli.main}
# Each command's results are named `new...`. The second item names one that holds noise.
COMMANDS = {
    "adapt": (
        "dp-tta adapt photos --model hf_vit --epsilon 1 --batch-size 2 --out new --predictions new.csv "
        "--report new.svg",
        "new/model.safetensors",
    ),
    "classify": ("dp-tta predict photos --model hf_vit --predictions new.csv", None),
    "train": ("nvdp train reviews.csv --encoder bert --release-epsilon 8 --epochs 1 --out new", None),
    "release": ("nvdp release reviews.csv --model model_v1_cap --out new", "new"),
    "predict": ("nvdp predict release_v1_cap.safetensors --model model_v1_cap --predictions new.csv", None),
    "fit": ("nvdp fit release_v1_cap.safetensors --labels reviews.csv --out new", None),
    "plot": ("dp-account plot --noise-multiplier 1 --delta 1e-6 --out new.svg", None),
}

listeners = []  # an audit hook cannot be removed
sys.addaudithook(lambda event, arguments: listeners and listeners[0](event, arguments))


@pytest.fixture(autouse=True)
def _inputs(_workplace, monkeypatch):
    monkeypatch.setattr("nvdp_jax._training.receiver_head._STEPS", 2)
    shutil.copytree(TESTS / "tta_jax" / "golden" / "hf_vit", "hf_vit")
    Path("photos").mkdir()
    for photo in (TESTS / "tta_jax" / "golden").glob("*.png"):
        shutil.copy(photo, "photos")


@pytest.fixture
def run(run_command):
    return lambda line: run_command(MAINS[line.split()[0]], *line.split()[1:])


def disk():
    return {path.as_posix(): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def results(state, before):
    """What is new in `state` and not hidden, grouped by its name in the working folder."""
    found = {}
    for name in state.keys() - before.keys():
        if not name.startswith(".partial-"):
            found.setdefault(name.partition("/")[0], {})[name] = state[name]
    return found


@contextlib.contextmanager
def moments():
    """Yields the files opened for writing, and what a kill would leave before each change to the disk."""
    written, states = [], []

    def listen(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            written.extend(
                [os.path.relpath(arguments[0])] if writes and not isinstance(arguments[0], int) else []
            )
            states.append(disk())

    listeners.append(listen)
    try:
        yield written, states
    finally:
        listeners.clear()


@pytest.fixture
def disk_with_room_for(monkeypatch):
    """Makes the system refuse a result's bytes past a size. pytest's own files must stay writable."""
    staged, limits = files.staged, resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextlib.contextmanager
    def full(size):
        @contextlib.contextmanager
        def limited(*arguments, **options):
            with staged(*arguments, **options) as draft:
                outer = resource.getrlimit(resource.RLIMIT_FSIZE)
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
                try:
                    yield draft
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, outer)

        with monkeypatch.context() as patch:
            patch.setattr(files, "staged", limited)
            yield

    return full


@pytest.mark.parametrize("command", COMMANDS)
def test_a_result_is_whole_or_absent_at_every_moment_and_on_a_full_disk(run, disk_with_room_for, command):
    (line, noisy), before = COMMANDS[command], disk()
    with moments() as (written, states):
        assert run(line).status == 0
    after = disk()
    finished = results(after, before)
    assert finished.keys() == {word for word in line.split() if word.startswith("new")}
    assert any(name.startswith(".partial-") for name in written)
    assert not any(name.startswith("new") for name in written)
    assert len(states) >= 4
    for state in (*states, after):
        assert before.items() <= state.items()
        assert results(state, before).items() <= finished.items()

    # The largest file does not fit, and smaller ones do.
    sizes = {name: max(len(part or b"") for part in parts.values()) for name, parts in finished.items()}
    largest = max(sizes, key=sizes.get)
    with disk_with_room_for(sizes[largest] // 2 if command != "adapt" else sizes["new"] + 100):
        outcome = run(line.replace(" new", " next"))
    assert (outcome.status, outcome.out) == (2, "")
    assert f"cannot write {largest.replace('new', 'next')}: " in outcome.err.splitlines()[-1]
    left = disk()
    assert after.items() <= left.items()
    if command == "adapt":  # its report is the largest, and the model, whose budget is spent, is kept
        assert results(left, after).keys() == {"next", "next.csv"}
        assert len(left[noisy.replace("new", "next")]) == len(after[noisy])
        assert left[noisy.replace("new", "next")] != after[noisy]
    else:
        assert left == after


def test_after_a_kill_in_the_middle_of_a_file_a_rerun_works_and_draws_new_noise(run):
    line, noisy = COMMANDS["release"]
    assert run(line.replace(" new", " earlier")).status == 0
    before, (program, *arguments) = disk(), line.split()
    size = len(before[noisy.replace("new", "earlier")]) - 4
    # The system kills a process whose file passes this size, and no clean-up runs. `save_file` would
    # claim the whole size first and so be killed before it wrote a byte.
    child = f"""
import resource, signal, safetensors.numpy as st
st.save_file = lambda tensors, path, metadata: path.write_bytes(st.save(tensors, metadata))
from {MAINS[program].__module__} import main
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
main()
"""
    killed = subprocess.run([sys.executable, "-B", "-c", child, *arguments], capture_output=True)
    assert killed.returncode == -signal.SIGXFSZ
    left = disk()
    assert before.items() <= left.items()
    assert not results(left, before)
    (torn,) = (content for name, content in left.items() if name not in before and content)
    assert len(torn) == size
    assert run(line).status == 0
    start = 8 + int.from_bytes(torn[:8], "little")  # the header's keys come in any order
    assert Path(noisy).read_bytes()[start:size] != torn[start:]
