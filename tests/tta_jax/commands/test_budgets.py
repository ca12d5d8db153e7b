"""`dp-tta adapt` with a ledger, from an adapted model, and by person."""

import csv
import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import accounting
import dp_jax
import tta_jax
from tta_jax._cli import main
from tta_jax._commands.adapt_loop import AdaptLoop
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax._images.image_set import Record

OLD = Path(__file__).parents[1] / "adapted_v1"
LEDGER = ["--ledger", "ledger", "--budget", 10]


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def adapt(run_command, golden, photos):
    def run(out, *options, model=golden / "hf_vit", images="photos"):
        return run_command(main, "adapt", images, "--model", model, "--out", out, "--json", *options)

    return run


@pytest.fixture
def streams(monkeypatch):
    """Skips the model's passes, where only the accounting is in question. Lists each run's records."""
    seen = []

    def skip(loop, records):
        seen.append(records)
        return loop.adapter.init(loop.classifier.params)

    for name in ("over_images", "over_people"):
        monkeypatch.setattr(AdaptLoop, name, skip)
    monkeypatch.setattr("tta_jax._commands.judging.verdict_for", lambda *_, **__: None)
    return seen


def admitted(records):
    return sorted(record.id for record in records if record.admitted)


def together(*epsilons, delta=1e-6):
    """The epsilon of runs that each had one of `epsilons` at delta 1e-6."""
    noise = sum(accounting.noise_multiplier(epsilon, delta=1e-6) ** -2 for epsilon in epsilons) ** -0.5
    return pytest.approx(accounting.epsilon(noise, delta=delta))


def test_a_growing_folder_is_charged_once_and_the_output_shows_nothing_of_it(adapt, streams, golden, photos):
    first = adapt("first", "--epsilon", 10, *LEDGER).json
    shutil.copy(golden / "tall.png", photos / "new.png")
    refused = adapt("second", "--epsilon", 10, *LEDGER)
    assert (refused.status, len(streams), Path("second").exists()) == (2, 1, False)
    assert "10 of 11 images cannot afford" in refused.err
    second = adapt("second", "--epsilon", 10, "--ledger", "ledger", "--skip-spent").json
    assert (len(streams[-1]), second["records"], admitted(streams[-1])) == (11, 11, ["new.png"])

    state = accounting.ledger_state("ledger")
    assert (state["records"], state["epsilon"]) == (11, first["privacy"]["epsilon"])
    assert [run["run_id"] for run in state["runs"]] == [
        run["privacy"].pop("run_id") for run in (first, second)
    ]
    assert first["privacy"] == second["privacy"]
    assert {path.name for path in Path("second").iterdir()} == {path.name for path in OLD.iterdir()}

    (photos / "new.png").rename(photos / "cat" / "newer.png")
    assert "--copies same" in adapt("third", "--epsilon", 10, *LEDGER, "--skip-spent").err
    quiet = adapt("third", "--epsilon", 10, *LEDGER, "--skip-spent", "--copies", "same")
    assert (quiet.status, len(streams), "no record can afford" in quiet.err) == (2, 2, True)


def test_a_person_under_two_names_fills_one_slot(adapt, streams, photos):
    shutil.copytree(photos / "cat", photos / "cat (copy)")
    (photos / "hound" / "new").mkdir()
    (photos / "hound" / "1.png").rename(photos / "hound" / "new" / "1.png")
    (photos / "a shortcut").symlink_to(photos / "hound" / "new")
    (photos / "hound" / "scan.HEIC").touch()
    outcome = adapt("out", "--epsilon", 4, "--group-by", "folder", *LEDGER, "--copies", "same")
    assert admitted(streams[-1]) == ["2", "cat", "hound"]
    assert accounting.ledger_state("ledger", record="cat")["epsilon"] == outcome.json["privacy"]["epsilon"]
    assert ("same person" in outcome.err, ".heic: 1" in outcome.err) == (True, True)
    assert any("took place" in limit for limit in outcome.json["privacy"]["not_covered"])
    assert "must stay apart" in adapt("next", "--epsilon", 4, "--predictions", "out/p.csv", model="out").err


@pytest.mark.parametrize(
    ("answer", "listed", "doubted"),
    [(None, None, True), (object(), None, False), (None, "config.json", False), (None, "privacy.json", True)],
)
def test_a_cached_parent_is_doubted_until_the_hub_has_denied_it_a_record(
    adapt, streams, golden, monkeypatch, answer, listed, doubted
):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: golden / "hf_vit")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: answer)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", (lambda _: [listed]) if listed else offline)
    assert ("cannot be asked" in adapt("out", "--epsilon", 1, model="clinic/vit").err) == doubted


def test_a_parents_record_counts_even_if_a_mirror_does_not_list_it(adapt, streams, golden, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: golden / "hf_vit")
    for name in ("hf_hub_download", "try_to_load_from_cache"):
        monkeypatch.setattr(huggingface_hub, name, lambda *_: str(OLD / "privacy.json"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["config.json"])
    assert adapt("out", "--epsilon", 4, model="clinic/vit").json["privacy"]["epsilon"] == together(10, 4)


def test_names_that_only_look_different_pay_from_one_budget(adapt, streams, photos):
    (photos / "cat").rename(photos / "chat é")
    (photos / "hound").rename(photos / "chat e\u0301 ")
    (photos / "chat e\u0301 " / "1.png").rename(photos / "chat e\u0301 " / "0.png")
    adapt("images", "--epsilon", 2, *LEDGER)
    twice = accounting.epsilon(accounting.noise_multiplier(2, delta=1e-6), delta=1e-6, uses=2)
    assert accounting.ledger_state("ledger", record="chat é/0.png")["epsilon"] == pytest.approx(twice)
    assert adapt("people", "--epsilon", 2, "--group-by", "folder").json["records"] == 2
    assert sorted(len(person.paths) for person in streams[-1]) == [3, 7]


def test_a_chain_adds_its_runs_unless_their_records_are_new(adapt, streams):
    def epsilon(out, model, *options):
        return adapt(out, *options, model=model).json["privacy"]["epsilon"]

    assert epsilon("b", OLD, "--epsilon", 4) == together(10, 4)
    assert epsilon("c", "b", "--epsilon", 6) == together(10, 4, 6)
    assert epsilon("d", "c", "--epsilon", 11, "--new-records") == together(10, 4, 6)
    assert epsilon("e", "d", "--epsilon", 20, "--new-records") == together(20)
    assert epsilon("f", "e", "--epsilon", 5) == together(20, 5)
    assert "all 6 adaptations" in accounting.explain("f")
    # The parent's epsilon is restated at the new, smaller delta.
    assert epsilon("g", "b", "--epsilon", 1, "--delta", 1e-9, "--new-records") == together(10, 4, delta=1e-9)


def test_a_ledger_shows_records_to_be_new_only_to_the_whole_of_a_chain(adapt, streams, golden, photos):
    def run(out, model, name, *options):
        for other in ("cat", "hound", "2"):
            hidden, shown = photos / f".{other}", photos / other
            (hidden if hidden.exists() else shown).rename(shown if other == name else hidden)
        return adapt(out, "--epsilon", 2, *LEDGER, *options, model=model)

    run("a", golden / "hf_vit", "cat")
    assert run("b", "a", "hound").json["privacy"]["epsilon"] == together(2)
    assert run("c", "b", "cat").json["privacy"]["epsilon"] == together(2, 2)  # its grandparent saw them
    assert "leave out --new-records" in run("d", "b", "cat", "--new-records").err
    assert run("d", OLD, "hound").json["privacy"]["epsilon"] == together(10, 2)
    outcome = run("e", "d", "2")  # the ledger holds the parent, but not the grandparent
    assert (outcome.json["privacy"]["epsilon"], "lacks a run" in outcome.err) == (together(10, 2, 2), True)


def test_a_parent_may_be_on_the_hub_and_passes_on_its_limits(adapt, streams, monkeypatch):
    def download(name, *, allow_patterns, **_):
        for pattern in allow_patterns:
            for file in OLD.glob(pattern):
                shutil.copy(file, "cache")
        return "cache"

    Path("cache").mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    tta_jax.load_classifier("clinic/adapted")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "cache")  # offline from here
    privacy = adapt("out", "--epsilon", 10, model="clinic/adapted").json["privacy"]
    assert privacy["epsilon"] == together(10, 10)
    assert {*json.loads((OLD / "privacy.json").read_text())["not_covered"]} <= {*privacy["not_covered"]}


def test_a_parent_without_a_guarantee_gives_none(adapt, streams):
    adapt("open", "--epsilon", 1, "--insecure-seed", 0, model=OLD)
    adapt("child", "--epsilon", 1, "--new-records", model="open")
    privacy = adapt("grandchild", "--epsilon", 1, model="child").json["privacy"]
    assert (privacy["private"], privacy["epsilon"]) == (False, None)
    assert "no guarantee" in adapt("charged", "--epsilon", 1, *LEDGER, model="open").err
    assert not Path("ledger").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--epsilon", 1, "--budget", 5], "need a --ledger"),
        (["--epsilon", 11, *LEDGER], "alone costs epsilon 11"),
        (["--no-privacy", *LEDGER], "no guarantee"),
        (["--epsilon", 1, "--insecure-seed", 1, *LEDGER], "no guarantee"),
        (["--epsilon", 1, *LEDGER, "--ledger", "out/ledger"], "must stay apart"),
        (["--epsilon", 1, *LEDGER, "--predictions", "ledger"], "different names"),
        (["--epsilon", 1, *LEDGER, "--model", "photos"], "config.json"),
        (["--epsilon", 1, *LEDGER, "--model", "edited"], "but it states 12"),
        (["--epsilon", 1, *LEDGER, "--model", OLD, "--group-by", "folder"], "is per image"),
        (["--epsilon", 1, "--group-by", "patient"], "--group-by takes only"),
        (["--no-privacy", "--method", "tent", "--group-by", "folder"], "--group-by needs"),
    ],
)
def test_a_mistake_costs_no_budget_and_no_work(adapt, streams, options, cause):
    record = Path(shutil.copytree(OLD, "edited"), "privacy.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"epsilon": 12}))
    before = set(Path().iterdir())
    outcome = adapt("out", *options)
    assert (outcome.status, outcome.out, outcome.err.count("\n"), streams) == (2, "", 1, [])
    assert cause in outcome.err
    assert set(Path().iterdir()) == before


def test_people_are_counted_and_all_their_images_predicted(
    adapt, shallow_vit, photos, monkeypatch, on_every_device
):
    sizes, adapter_for = [], AdaptOptions.adapter_for
    monkeypatch.setattr(
        AdaptOptions, "adapter_for", lambda *given: sizes.append(given[2]) or adapter_for(*given)
    )
    (photos / "cat" / "3.png").write_bytes(b"not an image")
    options = ["--epsilon", 10, "--group-by", "folder", "--predictions", "online.csv", *LEDGER]
    with on_every_device():
        result = adapt("out", *options, model=shallow_vit).json
    assert (result["records"], sizes, result["privacy"]["unit"]) == (3, [3], "person")
    assert accounting.ledger_state("ledger", record="hound")["epsilon"] == result["privacy"]["epsilon"] <= 10
    before, after = (load_file(folder / "model.safetensors") for folder in (shallow_vit, Path("out")))
    assert any((before[name] != after[name]).any() for name in before)
    online = sorted(row[:2] for row in csv.reader(Path("online.csv").read_text().splitlines()[1:]))
    offline = tta_jax.predict_folder(photos, model=shallow_vit)
    assert online == [[p.path, "" if p.label is None else str(p.class_index)] for p in offline]
    assert "belongs to nobody" in adapt("loose", *options[:4], images="photos/cat").err


@pytest.mark.parametrize("unit", ["images", "people"])
def test_a_spent_record_is_an_empty_slot_and_moves_no_other(tiny, golden, photos, unit):
    """With seeded noise and an update after every two records, any shift would show in the model."""

    def apply(params, images):
        return tiny.apply(params, images[:, ::4, ::4, :1])

    classifier, paths = tta_jax.load_classifier(golden / "hf_vit"), sorted(photos.rglob("*.png"))
    classifier.params, classifier.labels, broken = tiny.params, tuple("abcd"), photos / "broken.png"
    broken.write_bytes(b"not an image")
    privacy = dp_jax.Gaussian(clip_norm=0.1, noise_multiplier=1.0, batch_size=2, insecure_seed=0)
    adapter = tta_jax.adapter(apply, tta_jax.tent(), optax.sgd(1.0), privacy=privacy)
    loop = AdaptLoop(adapter, classifier, tiny.params, batch_size=2, window=1)
    each = 1 if unit == "images" else 2
    others = [Record("", paths[start : start + each]) for start in range(0, 8, 2)]

    def model(record):
        state = getattr(loop, f"over_{unit}")([others[0], record, *others[1:]])
        assert state.batches == 3
        return np.concatenate(jax.tree.leaves(state.adapted))

    # The person's 70 files run past the end of a chunk.
    spent, empty = Record("", paths[-each:], admitted=False), Record("", [broken] * (1 if each == 1 else 70))
    np.testing.assert_allclose(found := model(spent), model(empty), atol=1e-6)
    assert np.abs(found - model(spent._replace(admitted=True))).max() > 1e-3
