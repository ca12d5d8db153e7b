import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import accounting
from accounting._cli import main
from accounting._statements import attacker_odds

TESTS = Path(__file__).parents[1]
ADAPTED, NVDP = TESTS / "tta_jax" / "adapted_v1", TESTS / "nvdp_jax" / "data"


def page(path):
    return " ".join(accounting.explain(path).split())


def altered(folder, **changes):
    (folder / "privacy.json").write_text(
        json.dumps(json.loads((ADAPTED / "privacy.json").read_text()) | changes)
    )
    return folder


def test_an_adapted_model_gets_one_page_with_the_odds_of_its_noise(run_command):
    record, outcome = (
        json.loads((ADAPTED / "privacy.json").read_text()),
        run_command(main, "explain", ADAPTED),
    )
    text, mu = " ".join(outcome.out.split()), 2 / record["mechanism"]["noise_multiplier"]
    assert len(outcome.out.splitlines()) < 50
    for part in "image classifier", "epsilon 10, delta 1e-06, per image", "From whom", *record["not_covered"]:
        assert part in text
    found = np.array(re.findall(r"at most ([\d.]+)%", text), float)
    exact = 100 * np.array([stats.norm.cdf(mu / 2), stats.norm(mu).sf(stats.norm.isf(0.01))])
    assert np.all((exact <= found) & (found < exact + 0.1))
    result = run_command(main, "explain", ADAPTED / "privacy.json", "--json").json
    assert (result["privacy"], "82.3%" in result["statement"]) == (record, True)


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 0), (2, 0), (6, 0), (1, 0.005)])
def test_the_general_odds_are_those_of_the_worst_mechanism(epsilon, delta):
    """It reveals its input with chance delta, and otherwise answers by randomised response."""
    truth = (1 - delta) / (1 + np.exp(-epsilon))
    first = np.array([delta, truth, 1 - delta - truth, 0])  # in falling order of likelihood ratio
    second, odds = first[::-1], attacker_odds.of_any(epsilon, delta)
    assert odds.accuracy == pytest.approx(np.maximum(first, second).sum() / 2)
    assert odds.detection == pytest.approx(np.interp(0.01, second.cumsum(), first.cumsum()))


def test_gaussian_odds_are_claimed_for_gaussian_noise_alone(tmp_path):
    assert "at most 58.9% " in page(altered(tmp_path, epsilon=2))
    for mechanism in {"name": "cap"}, {"name": "nvib"}, {"name": "gaussian", "label_epsilon": 1}:
        assert "at most 88.1% " in page(altered(tmp_path, epsilon=2, mechanism=mechanism))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (
            "release_v1_cap.safetensors",
            ["This is a release", "epsilon 30, delta 0, per row", "promises little"],
        ),
        ("release_v1_scores.safetensors", ["epsilon 36"]),
        ("model_v1_nvib", ["not of this folder", "- rows used in training"]),
        ("model_v1_private", ["The weights have a guarantee of their own"]),
    ],
)
def test_every_nvdp_output_is_explained(name, parts):
    assert all(part in page(NVDP / name) for part in parts)


def test_a_fitted_head_is_told_from_a_model(tmp_path):
    head = shutil.copytree(NVDP / "model_v1_cap" / "receiver", tmp_path / "head")
    shutil.copy(NVDP / "model_v1_cap" / "privacy.json", head)
    assert "fitted on a release" in page(head)


def test_an_output_without_a_guarantee_promises_nothing(tmp_path):
    for path in NVDP / "release_v1_paper.safetensors", altered(tmp_path, private=False):
        assert "NOTHING" in page(path)
        assert not re.search("Certified|at most", page(path))


def test_anything_else_is_refused_by_name(run_command, tmp_path):
    others = [NVDP / "lost", NVDP / "bert", NVDP / "reviews.csv", NVDP / "bert" / "model.safetensors"]
    for path in *others, NVDP / "bert" / "config.json", altered(tmp_path, epsilon=-1):
        outcome = run_command(main, "explain", path)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
        assert str(path) in outcome.err
