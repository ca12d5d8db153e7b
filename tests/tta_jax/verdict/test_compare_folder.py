"""`compare_folder`: its guarantee, its ledger and its refusals."""

import shutil

import numpy as np
import pytest
from PIL import Image

import accounting
from tta_jax._commands import comparing
from tta_jax._commands.comparing import compare_folder


@pytest.fixture
def compare(photos, shallow_vit):
    return lambda **options: compare_folder(photos, model=shallow_vit, source=shallow_vit, **options)


@pytest.fixture
def calls(monkeypatch):
    """Skips the models' passes, and lists what each verdict was asked for."""
    seen = []
    monkeypatch.setattr(comparing, "verdict_for", lambda records, *_, **asked: seen.append((records, asked)))
    return seen


def test_a_model_differs_from_itself_on_no_image(compare, photos):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (50, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(photos / f"more {index}.png")
    found = compare(no_privacy=True, class_shares={"cat": 0.5})
    assert (found.records, found.privacy["private"], found.verdict.outcome) == (60, False, "unclear")
    assert (found.verdict.changed, found.verdict.usable) == pytest.approx((0, 1), abs=1e-5)
    assert (found.verdict.declared_shares, found.verdict.agreement) == (True, found.verdict.source_agreement)


def test_the_guarantee_is_that_of_the_noise_that_was_used(compare, calls):
    privacy = compare(epsilon=2, delta=1e-5, group_by="folder").privacy
    records, asked = calls[0]
    assert accounting.epsilon(asked["noise_multiplier"], delta=1e-5) == pytest.approx(2, rel=1e-3)
    assert (privacy["epsilon"], privacy["unit"], len(records)) == (pytest.approx(2, rel=1e-3), "person", 3)
    assert any("runs that made the two models" in limit for limit in privacy["not_covered"])
    assert not compare(epsilon=2, insecure_seed=0).privacy["private"]


def test_a_ledger_is_charged_and_stops_a_run_before_its_work(compare, calls, photos, golden, tmp_path):
    options = {"epsilon": 4, "ledger": tmp_path / "ledger", "budget": 5}
    privacy = compare(**options).privacy
    state = accounting.ledger_state(options["ledger"])
    assert (state["records"], state["epsilon"]) == (10, privacy["epsilon"])
    assert [(run["command"], run["run_id"]) for run in state["runs"]] == [("compare", privacy["run_id"])]

    shutil.copy(golden / "tall.png", photos / "new.png")
    with pytest.raises(ValueError, match="10 of 11 images cannot afford"):
        compare(**options)
    assert len(calls) == 1
    compare(**options, skip_spent=True)
    assert [record.id for record in calls[1][0] if record.admitted] == ["new.png"]


def test_copies_are_warned_of(compare, calls, photos, capsys):
    shutil.copy(photos / "cat" / "0.png", photos / "again.png")
    compare(epsilon=4)
    assert "2 copies of one image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --epsilon"),
        ({"epsilon": 1, "no_privacy": True}, "either --epsilon"),
        ({"no_privacy": True}, "no guarantee"),
        ({"epsilon": 1, "insecure_seed": 0}, "no guarantee"),
        ({"epsilon": 1, "class_shares": {"zebra": 0.5}}, "zebra"),
        ({"epsilon": 1, "precision": "half"}, "precision"),
    ],
)
def test_a_mistake_costs_nothing(compare, calls, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        compare(**options, ledger=tmp_path / "ledger", budget=5)
    assert (calls, (tmp_path / "ledger").exists()) == ([], False)
