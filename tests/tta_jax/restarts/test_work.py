import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import accounting
import tta_jax
from tta_jax._cli import main
from tta_jax._commands import judging
from tta_jax._commands.adapt_loop import AdaptLoop
from tta_jax._commands.work_folder import WorkFolder

DATA = Path(__file__).parent / "data"
LEDGER = {"ledger": "book", "budget": 7}


@pytest.fixture(scope="module")
def photos(tmp_path_factory, images):
    """Two full windows and a short one, of 26 people."""
    folder = tmp_path_factory.mktemp("photos")
    for index, image in enumerate(images[:130]):
        (folder / f"p{index // 5}").mkdir(exist_ok=True)
        image.save(folder / f"p{index // 5}" / f"{index}.png")
    return folder


@pytest.fixture
def adapt(photos):
    usual = {"model": DATA / "model", "out": "out", "epsilon": 4, "work": "work", "predictions": "online.csv"}
    return lambda images=photos, **options: tta_jax.adapt_folder(images, **usual | options)


@pytest.fixture
def draws(monkeypatch):
    """The streams that passed through the adapter, and the verdicts that were drawn."""
    found, over_images = [], AdaptLoop.over_images

    def stream(self, records):
        found.append([record.id for record in records])
        return over_images(self, records)

    def verdict(*_, **__):
        reasons = (os.urandom(8).hex(),)
        found.append(tta_jax.Verdict(outcome="unclear", reasons=reasons, records=0, declared_shares=False))
        return found[-1]

    monkeypatch.setattr(AdaptLoop, "over_images", stream)
    monkeypatch.setattr(judging, "verdict_for", verdict)
    return found


def test_killed_at_any_moment_it_carries_on_without_a_second_charge_or_sum(
    adapt, draws, killed_at, monkeypatch
):
    saved, save = [], WorkFolder.save

    def spy(self, state, predictions, done):
        before = self.journal.progress["done"]
        try:
            save(self, state, predictions, done)
        finally:
            saved.extend(range(before, self.journal.progress["done"]))

    monkeypatch.setattr(WorkFolder, "save", spy)
    for moment in itertools.count(step=2):  # just after one write is the same as just before the next
        Path(f"moment {moment}").mkdir()
        os.chdir(f"moment {moment}")
        saved.clear(), draws.clear()
        with killed_at(moment + 1) as dead:
            adapt(**LEDGER)
        if saved or Path("out").exists():
            assert len(accounting.ledger_state("book")["runs"]) == 1
        result, state = adapt(**LEDGER), accounting.ledger_state("book")
        assert [(run["run_id"], run["records"]) for run in state["runs"]] == [(result.privacy["run_id"], 130)]
        assert state["epsilon"] == pytest.approx(4)
        assert saved == list(range(130))  # each record is in exactly one sum that reached the disk
        assert len({row.path for row in result.predictions}) == len(result.predictions) == 130
        assert len(Path("online.csv").read_text().splitlines()) == 131
        streams = [found for found in draws if isinstance(found, list)]
        assert streams[0][-len(streams[-1]) :] == streams[-1]
        assert [found for found in draws if not isinstance(found, list)] == [result.verdict]
        os.chdir("..")
        if not dead:
            break
    assert moment > 20


def test_without_noise_a_resumed_run_gives_the_unbroken_runs_model(adapt, killed_at):
    options = {"batch_size": 48, "epsilon": None, "no_privacy": True, "insecure_seed": 0, "no_verdict": True}
    with killed_at(5) as dead:
        adapt(**options)
    assert dead
    resumed, unbroken = adapt(**options), adapt(**options, work=None, out="unbroken", predictions=None)
    assert resumed.predictions == unbroken.predictions
    assert Path("out/model.onnx").read_bytes() == Path("unbroken/model.onnx").read_bytes()


def test_a_finished_run_draws_nothing_more(adapt, draws, run_command, photos):
    first = adapt(group_by="folder")
    count = len(draws)
    again = run_command(
        main,
        "adapt",
        photos,
        "--model",
        "model",
        "--epsilon",
        4,
        "--group-by",
        "folder",
        "--work",
        "work",
        "--out",
        "again",
        "--json",
    )
    assert len(draws) == count
    assert again.json["verdict"] == first.verdict.to_dict()
    assert {path.name: path.read_bytes() for path in Path("again").iterdir()} == {
        path.name: path.read_bytes() for path in Path("out").iterdir()
    }
    assert any("--work" in limit for limit in json.loads(Path("out/privacy.json").read_text())["not_covered"])
    with pytest.raises(FileExistsError):
        adapt(group_by="folder", out="model")


@pytest.mark.usefixtures("draws")
def test_a_changed_run_or_a_restored_folder_is_refused(adapt, killed_at, photos, images):
    with killed_at(9):
        adapt(**LEDGER)
    shutil.copytree("work", "backup")
    images[199].save(shutil.copytree(photos, Path("changed")) / "p0" / "0.png")
    for message, options in {
        "differs in its images": {"images": "changed"},
        "differs in its epsilon": {"epsilon": 5},
        "differs in its batch_size": {"batch_size": 32},
        "differs in its verdict_share": {"no_verdict": True},
        "differs in its preprocessing's mean": {"mean": [0.1] * 3, "std": [3] * 3},
        "differs in its ledger": {"ledger": None, "budget": None},
        "must stay apart": {"work": "out/work"},
        "must lie outside": {"images": "changed", "ledger": "changed/book"},
    }.items():
        with pytest.raises(ValueError, match=message):
            adapt(**LEDGER | options)
    adapt(**LEDGER)
    with pytest.raises(ValueError, match="copy or was restored"):
        adapt(**LEDGER, work="backup", out="second", predictions=None)
    assert len(accounting.ledger_state("book")["runs"]) == 1


def test_a_resumed_run_leaves_out_the_records_that_could_not_afford_it(adapt, killed_at, monkeypatch):
    admitted = []

    def skip(loop, records):
        admitted.append(sorted(record.id for record in records if record.admitted))
        return loop.adapter.init(loop.classifier.params)

    monkeypatch.setattr(AdaptLoop, "over_images", skip)
    options = {"ledger": "book", "budget": 4, "skip_spent": True, "no_verdict": True, "predictions": None}
    Path("scans").mkdir()
    Path("scans/old.ppm").write_bytes(b"P6 2 2 255 " + b"a" * 12)
    adapt("scans", **options, work=None, out="first")
    Path("scans/new.ppm").write_bytes(b"P6 2 2 255 " + b"b" * 12)
    with killed_at(6):  # after the charge, and before the first checkpoint
        adapt("scans", **options)
    adapt("scans", **options)
    assert admitted == [["old.ppm"], ["new.ppm"], ["new.ppm"]]


def test_a_folder_of_version_1_carries_on(adapt, draws, images):
    """It was made at epsilon 4 from these 66 files, and killed after its first checkpoint."""
    Path("scans").mkdir()
    for index, image in enumerate(images[:66]):  # PPM, whose bytes no version of a compressor changes
        Path(f"scans/{index}.ppm").write_bytes(b"P6 2 2 255 " + image.tobytes())
    shutil.copytree(DATA / "work_v1", "work")
    result = adapt("scans", batch_size=np.int64(64))
    assert draws == [[row.path for row in result.predictions[64:]], result.verdict]
    assert sorted(row.path for row in result.predictions) == sorted(f"{index}.ppm" for index in range(66))
    assert result.privacy["epsilon"] == pytest.approx(4)


def test_the_verdict_and_the_adaptation_together_cost_what_is_stated(adapt, monkeypatch, caplog):
    noises = []

    def verdict(records, model, source, *, noise_multiplier, **_):
        noises.append(noise_multiplier)

    def skip(loop, _):
        noises.append(loop.adapter.privacy.noise_multiplier)
        return loop.adapter.init(loop.classifier.params)

    monkeypatch.setattr(judging, "verdict_for", verdict)
    monkeypatch.setattr(AdaptLoop, "over_images", skip)
    privacy = adapt(work=None, **LEDGER).privacy
    together = accounting.epsilon(np.sum(np.array(noises) ** -2) ** -0.5, delta=1e-6)
    assert len(noises) == 2
    assert 3.999 < together <= privacy["epsilon"] <= 4
    assert accounting.ledger_state("book")["epsilon"] == pytest.approx(4)
    assert "130 records are probably too few" in caplog.text
