"""An output that cannot be written is refused before the work, and a later failure tells of the charge."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import accounting._cli
import nvdp_jax._cli
import tta_jax._cli
from _dp_io import drafts, files
from tta_jax._commands.adapt_loop import AdaptLoop

GOLDEN = Path(__file__).parent / "tta_jax" / "golden"
MAINS = {"dp-account": accounting._cli.main, "dp-tta": tta_jax._cli.main, "nvdp": nvdp_jax._cli.main}
ADAPT = "dp-tta adapt photos --model hf_vit --epsilon 1 --ledger ledger --budget 60 --out new"
RELEASE = "nvdp release notes.csv --model model_v1_cap --id-column id --ledger ledger --budget 60 --out new"
# No input of these exists, so one that got as far as reading would give another message.
OUTPUTS = [
    "dp-tta adapt none --model none --epsilon 1 --ledger ledger --budget 9 --out",
    "dp-tta adapt none --model none --epsilon 1 --out new --predictions",
    "dp-tta adapt none --model none --epsilon 1 --out new --report",
    "dp-tta predict none --model none --predictions",
    "nvdp train none.csv --encoder none --release-epsilon 8 --out",
    "nvdp release none.csv --model none --id-column id --ledger ledger --budget 9 --out",
    "nvdp predict none --model none --predictions",
    "nvdp fit none --out",
    "dp-account plot --noise-multiplier 1 --delta 1e-6 --out",
]


@pytest.fixture(autouse=True)
def _inputs(_workplace):
    shutil.copytree(GOLDEN / "hf_vit", "hf_vit")
    Path("photos").mkdir()
    shutil.copy(GOLDEN / "tall.png", "photos")
    Path("notes.csv").write_text("id,sentence\n1,good\n")
    Path("dangling").symlink_to("nowhere")
    Path("loop").symlink_to("loop")


@pytest.fixture
def run(run_command):
    return lambda line: run_command(MAINS[line.split()[0]], *line.split()[1:])


@pytest.fixture
def during_the_work(monkeypatch):
    """Functions to call in place of an adaptation's passes."""
    events = []

    def skip(stream, _):
        for event in events:
            event()
        return stream.adapter.init(stream.classifier.params)

    monkeypatch.setattr(AdaptLoop, "over_images", skip)
    monkeypatch.setattr("tta_jax._commands.judging.verdict_for", lambda *_, **__: None)
    return events


def charges():
    return accounting.ledger_state("ledger")["runs"]


@pytest.mark.parametrize("line", OUTPUTS)
def test_every_output_is_tried_first_and_nothing_is_left(run, line):
    before = set(Path().iterdir())
    for name, cause in [("dangling/a.png", "is a broken link"), (f"more/{'n' * 300}.png", "name too long")]:
        outcome = run(f"{line} {name}")
        assert (outcome.status, outcome.err.count("\n")) == (2, 1)
        assert f"cannot write {name}: " in outcome.err
        assert cause in outcome.err
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("loop/out", "is a broken link"),
        ("notes.csv/more/out", "is not a folder"),
        (f"more/{'n' * 300}/out", "name too long"),
        ("é" * 128, "name too long"),
        ("more/../notes.csv", "already exists"),
        ("more/../dangling/out", "is a broken link"),
    ],
)
def test_other_names_that_cannot_be_written(name, cause):
    before = set(Path().iterdir())
    with pytest.raises(OSError, match=cause):
        files.require_new(Path(name))
    assert set(Path().iterdir()) == before


def test_a_path_that_leaves_no_room_for_the_files_inside_it_is_refused():
    room = os.pathconf(".", "PC_PATH_MAX") - len(str(Path.cwd())) - 30
    with pytest.raises(OSError, match="name too long"):
        files.require_new(Path(("n" * 199 + "/") * (room // 200) + "n" * (room % 200)))


@pytest.mark.parametrize("name", ["n" * 255, "more/and more/out", "more/../out", "../out"])
def test_a_name_that_can_be_written_passes_without_a_trace(name):
    before = set(Path("..").rglob("*"))
    files.require_new(Path(name))
    assert set(Path("..").rglob("*")) == before
    files.write_csv(Path(name), ["a"], [])
    assert Path(name).read_text() == "a\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--ledger dangling/ledger", "is a broken link"),
        ("--ledger loop", "is not a file"),
        (f"--ledger more/{'n' * 250}", "-journal"),
        ("--predictions a --report a/b.png", "none inside another"),
        ("--predictions a --ledger a/ledger", "none inside another"),
    ],
)
def test_a_ledger_or_a_clash_that_would_fail_later_is_refused(run, during_the_work, options, cause):
    during_the_work.append(lambda: pytest.fail("the slow work started"))
    before, outcome = set(Path().iterdir()), run(f"{ADAPT} {options}")
    assert (outcome.status, outcome.err.count("\n"), set(Path().iterdir())) == (2, 1, before)
    assert cause in outcome.err


def test_an_existing_ledger_is_tried_too(run, during_the_work):
    assert run(ADAPT).status == 0
    during_the_work.append(lambda: pytest.fail("the slow work started"))
    assert "-journal" in run(f"{ADAPT}er --ledger {Path('ledger').rename('n' * 250)}").err


def test_a_name_that_is_taken_during_an_adaptation_costs_no_budget(run, during_the_work):
    during_the_work.append(Path("new").mkdir)
    assert ("already exists" in run(ADAPT).err, charges()) == (True, [])


@pytest.mark.parametrize(
    ("line", "name"), [(ADAPT, "new"), (f"{ADAPT} --predictions a.csv", "a.csv"), (RELEASE, "new")]
)
def test_a_write_that_fails_after_the_charge_says_so(run, during_the_work, monkeypatch, line, name):
    def flush(path):
        if path.name == name:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(drafts, "flush", flush)
    outcome, (charge,) = run(line), charges()
    assert (outcome.status, Path(name).exists()) == (2, False)
    assert outcome.err.splitlines()[-1].endswith(
        f"cannot write {name}: No space left on device. "
        f"The budget was already charged for this run ({charge['run_id']}), and a rerun pays again"
    )


def test_without_a_ledger_a_failed_write_tells_of_no_charge():
    with pytest.raises(FileExistsError, match=r"remove it$"):
        nvdp_jax.Release.load("release_v1_cap.safetensors").save("notes.csv")
