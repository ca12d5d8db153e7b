"""Releases by person, and with a ledger."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import accounting
from _dp_io import checkpoints
from _dp_io.tables import reading
from accounting._epsilon.costs import Cost
from accounting._ledger.charging import LedgerOptions
from nvdp_jax import Model, Release
from nvdp_jax._cli import main
from nvdp_jax._columns.id_columns import IdOptions
from nvdp_jax._privacy import box_certificate, mechanisms
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax.encoders._encoder import Encoder

pytestmark = pytest.mark.usefixtures("_workplace")

DATA = Path(__file__).parents[1] / "data"
RELEASE = ["release", "notes.csv", "--model", "model_v1_cap", "--out", "new"]
LEDGER = ["--ledger", "ledger", "--budget", 60]
BY_ID = [*LEDGER, "--id-column", "who"]


@pytest.fixture(scope="module")
def cap():
    return Model.load(DATA / "model_v1_cap")


@pytest.fixture
def used(monkeypatch):
    """For the last release, which rows reached the noise as anything but the placeholder."""
    found, release = [], mechanisms.release

    def spy(posterior, *arguments, **options):
        found[:] = np.any(posterior.mean, axis=(1, 2)).tolist()
        return release(posterior, *arguments, **options)

    monkeypatch.setattr(mechanisms, "release", spy)
    return found


def notes(*owners):
    return [{"who": who, "sentence": f"good {row}", "label": "liked"} for row, who in enumerate(owners)]


def write_notes(*owners):
    Path("notes.csv").write_text("who,sentence,label\n" + "".join(f"{who},good,liked\n" for who in owners))


def spent(record=None):
    return accounting.ledger_state("ledger", record=record)["epsilon"]


def with_mechanism(model, name, epsilon):
    mechanism = Mechanism.calibrate(name, epsilon, delta=1e-5, slots=1, dim=3)
    sender = dataclasses.replace(model._sender, network=model._sender.network.clone(mechanism=mechanism))
    return dataclasses.replace(model, _sender=sender)


def test_only_a_persons_first_rows_are_used_and_they_share_the_epsilons(cap, used, capsys):
    rows = notes("Zoë", "bob", " Zoe\u0308", "", "Zoë\u200b", "bob", "bob")
    release = cap.release(rows, group_by="who", max_rows=2, label_epsilon=3)
    assert used == [True, True, True, False, False, True, False]
    assert "2 of 7 rows come after a person's first 2" in capsys.readouterr().err
    release.save("z")
    record = (release := Release.load("z")).privacy
    assert (record.unit, record.epsilon, release._label_noise.epsilon) == ("person", 33, 1.5)
    assert (record.mechanism["epsilon"], record.mechanism["max_rows"]) == (15, 2)
    assert any("row count" in limit for limit in record.not_covered)
    assert record == cap.release(notes("a"), group_by="who", max_rows=2, label_epsilon=3).privacy
    assert len(cap.receiver.predict(release)) == 7


def test_further_rows_get_a_uniform_label_and_the_noise_drawn_is_the_split_one(cap):
    model, rows = with_mechanism(cap, "gaussian", 8), notes(*["a"] * 3000)
    release = model.release(rows, group_by="who", max_rows=4, label_epsilon=200, insecure_seed=0)
    assert release.labels[:4].tolist() == [1] * 4
    assert release.labels[4:].mean() == pytest.approx(0.5, abs=0.04)
    assert (np.mean(release.sample.z[4:]), np.std(release.sample.z[4:])) == pytest.approx((0, 2), abs=0.06)


@pytest.mark.parametrize("name", ["cap", "gaussian", "nvib"])
@pytest.mark.parametrize("rows", [1, 3, 7])
def test_a_persons_rows_together_cost_the_models_epsilon(name, rows):
    mechanism = Mechanism.calibrate(name, 5.0, delta=1e-5, slots=2, dim=3).per_person(rows)
    limits, record = mechanism.limits, mechanism.record()
    assert 5 - 1e-6 < record.epsilon <= 5
    assert mechanism.cost().epsilon_at(1e-5) == pytest.approx(record.epsilon, rel=1e-12)
    if name == "cap":
        assert limits.epsilon == pytest.approx(5 / rows)
    elif (name, rows) == ("nvib", 1):
        assert mechanism.cost() == (0, record.epsilon, 1e-5)
    else:
        assert not any(box_certificate.spreads(limits))
        mu = math.hypot(*[2 * limits.mean_norm / limits.std[0]] * (2 * rows))
        delta = special.ndtr(mu / 2 - 5 / mu) - math.exp(5) * special.ndtr(-mu / 2 - 5 / mu)
        assert delta == pytest.approx(1e-5)


def test_spent_rows_stop_a_release_or_become_the_fixed_point(run_command, used):
    write_notes("secret-a", "secret-b", "secret-a ")
    first = run_command(main, *RELEASE, *BY_ID, "--out", "first", "--json").json["privacy"]
    assert (spent("secret-a"), spent("secret-b")) == (60, 30)
    write_notes("secret-c", "secret-a", "secret-b", "")
    refused = run_command(main, *RELEASE, *BY_ID)
    assert (refused.status, Path("new").exists(), refused.err.count("--skip-spent")) == (2, False, 1)
    second = run_command(main, *RELEASE, *BY_ID, "--skip-spent", "--json").json["privacy"]
    assert used == [True, False, True, False]
    assert (spent("secret-a"), spent("secret-b"), spent("secret-c")) == (60, 60, 30)

    runs = [run["run_id"] for run in accounting.ledger_state("ledger")["runs"]]
    assert [first.pop("run_id"), second.pop("run_id")] == runs
    assert first == second
    tensors, metadata = checkpoints.read_tensors(Path("new"))
    assert (tensors.keys(), metadata.keys()) == ({"z"}, {"format_version", "model_id", "privacy"})
    assert b"secret" not in Path("new").read_bytes()


def test_each_kind_of_release_is_charged_what_it_reports(cap):
    gaussian, nvib = with_mechanism(cap, "gaussian", 8), Model.load("model_v1_nvib")
    options = {"ledger": "ledger", "budget": 70, "budget_delta": 2e-5, "group_by": "who"}
    cap.release(notes("cap", "cap"), max_rows=3, label_epsilon=2, **options)
    for _ in range(2):
        nvib.release(notes("nvib", "nvib"), **options)
        gaussian.release(notes("gaussian"), max_rows=3, **options)
    twice = accounting.epsilon(accounting.noise_multiplier(8, delta=1e-5) / math.sqrt(2), delta=2e-5)
    assert [spent(name) for name in ("cap", "nvib", "gaussian")] == pytest.approx([32, 60, twice])
    accounting.set_budget("ledger", budget=1000)
    with pytest.raises(ValueError, match="would reach a delta of 3"):
        nvib.release(notes("nvib"), ledger="ledger", group_by="who")

    gaussian.release(notes("a"), ledger="whole", budget=8, id_column="who")
    assert accounting.ledger_state("whole")["epsilon"] == gaussian.privacy.epsilon


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", 5], "need a --ledger"),
        (["--skip-spent"], "need a --ledger"),
        (["--id-column", "who"], "needs a --ledger"),
        (["--max-rows", 2], "needs --group-by"),
        (["--group-by", "who", "--max-rows", 0], "--max-rows must be"),
        (["--group-by", "patient"], "no column 'patient'"),
        (["--group-by", "sentence"], "an id must be public"),
        (LEDGER, "give --id-column or --group-by"),
        ([*BY_ID, "--group-by", "who"], "leave out --id-column"),
        (["--ledger", "ledger", "--id-column", "who"], "give --budget to start it"),
        ([*BY_ID, "--budget", 29], "alone costs epsilon 30"),
        ([*BY_ID, "--label-epsilon", 1], "'b', used 2 times here, would reach epsilon 62"),
        ([*BY_ID, "--text-column", "body"], "no column 'body'"),
        ([*BY_ID, "--label-epsilon", 1, "--label-column", "y"], "no column 'y'"),
        ([*BY_ID, "--out", "reviews.csv"], "already exists"),
        ([*BY_ID, "--ledger", "new"], "must stay apart"),
        ([*BY_ID, "--ledger", "reviews.csv"], "reviews.csv is not a dp-jax ledger"),
        ([*BY_ID, "--no-privacy"], "no guarantee"),
        ([*BY_ID, "--insecure-seed", 0], "no guarantee"),
        ([*BY_ID, "--model", "model_v1_paper"], "no privacy guarantee"),
        ([*BY_ID, "--model", "model_v1_paper", "--no-privacy"], "no guarantee"),
    ],
)
def test_a_mistake_costs_no_budget_and_no_work(run_command, monkeypatch, options, message):
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("the slow work started"))
    write_notes("a", "b", "b")
    before = set(Path().iterdir())
    outcome = run_command(main, *RELEASE, *options)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert set(Path().iterdir()) == before


def test_a_clip_is_known_by_its_path_and_a_renamed_one_stops_the_release():
    def admit(*paths, **terms):
        Path("clips/list.csv").write_text("\n".join(["audio", *map(str, paths)]))
        options = LedgerOptions(ledger="ledger", budget=2, skip_spent=True, **terms)
        owners = IdOptions(options, id_column=None, group_by=None, max_rows=None)
        admission = owners.admit(
            reading.read("clips/list.csv"), ["audio"], kind="clip", cost=Cost(0, 1), delta=0
        )
        admission.claim.charge()
        return admission.admitted

    Path("clips").mkdir()
    for name in "ab":
        Path(f"clips/{name}.wav").write_text(name)
    assert admit("a.wav", "b.wav") == admit("./x/../a.wav", "lost.wav") == [True, True]
    assert admit(Path("clips/a.wav").absolute()) == [False]
    Path("clips/a.wav").rename("clips/c.wav")
    with pytest.raises(ValueError, match=r"'c\.wav' is a copy .* under 'a\.wav'"):
        admit("c.wav")
    assert admit("c.wav", "b.wav", copies="same") == [False, True]


def test_another_column_of_ids_cannot_start_budgets_afresh(cap):
    rows = [{**row, "visit": f"v{index}"} for index, row in enumerate(notes("a", "b"))]
    cap.release(rows, ledger="ledger", budget=60, id_column="who")
    with pytest.raises(ValueError, match="by the column 'who', not 'visit'"):
        cap.release(rows, ledger="ledger", id_column="visit")
    with pytest.raises(ValueError, match="holds the labels"):
        cap.release(rows, group_by="Label")
    cap.release(rows, ledger="ledger", id_column="WHO")
    assert spent() == 60


@pytest.mark.parametrize(("middle", "warned"), [("p2,great\np3,height 5", True), ("and more", False)])
def test_rows_that_two_stray_quotes_swallow_are_pointed_out(capsys, middle, warned):
    Path("notes.csv").write_text(f'who,sentence\np1,"he said\n{middle}"\np4,dull\n')
    assert len(reading.read("notes.csv").rows) == 2
    assert ("look like rows" in capsys.readouterr().err) == warned


def test_an_invisible_character_gives_nobody_another_row_or_budget(cap, used):
    options = {"group_by": "who", "ledger": "ledger", "budget": 30, "skip_spent": True}
    cap.release(notes("ann", "ann\ufe0f", "\u3164", "bob\0"), **options)
    assert used == [True, False, False, True]
    cap.release(notes("ann\u034f", "bob", "cy"), **options)
    assert used == [False, False, True]
    with pytest.raises(ValueError, match=r"no row .* has an id"):
        cap.release(notes("\ufe0f"), **options)
