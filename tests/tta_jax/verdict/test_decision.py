"""The verdict on made-up predictions, whose true accuracy is known."""

import json

import numpy as np
import pytest

from tta_jax._verdict import decision, statistics
from tta_jax._verdict.verdict import Verdict

RECORDS, NOISE = 2000, 2.4  # about epsilon 4
EVEN, UNEVEN = np.full(5, 0.2), np.array([0.6, 0.2, 0.1, 0.06, 0.04])


def truth(shares):
    return np.random.default_rng(0).choice(len(shares), RECORDS, p=shares)


def guesses(classes, accuracy, shares, seed=1):
    """Logits [records, 2 views, K] of a model that knows some images, and guesses anew on each other view."""
    rng = np.random.default_rng(seed)
    known = rng.random((RECORDS, 1)) < accuracy
    picked = np.where(known, classes[:, None], rng.choice(len(shares), (RECORDS, 2), p=shares))
    return 2.0 * (picked[..., None] == np.arange(len(shares))) - 1


def judge(model, source, shares=None, noise=NOISE, multi_label=False):
    layout = statistics.Layout(max(model.shape[-1], 2), multi_label)
    total = sum(
        layout.vector([[statistics.predictions(logits, multi_label=multi_label) for logits in pair]])
        for pair in zip(model, source, strict=True)
    )
    return decision.decide(
        total + np.random.default_rng(2).normal(0, noise, layout.size),
        labels=[f"class {index}" for index in range(layout.classes)],
        multi_label=multi_label,
        class_shares=shares,
        noise_multiplier=noise,
        records=len(model),
    )


@pytest.mark.parametrize(("classes", "declared"), [(2, True), (2, False), (5, True), (1000, False)])
def test_a_gain_is_better_and_its_reverse_and_a_collapse_are_worse(classes, declared):
    even = np.full(classes, 1 / classes)
    good, poor = (guesses(truth(even), accuracy, even) for accuracy in (0.8, 0.6))
    collapsed = poor + 10 * (np.arange(classes) == 0)
    pairs = (good, poor), (poor, good), (collapsed, poor)
    outcomes = [judge(*pair, even if declared else None).outcome for pair in pairs]
    assert outcomes == ["better", "worse", "worse"]


def test_without_noise_the_figures_are_those_counted_directly():
    source = guesses(truth(EVEN), 0.6, EVEN)
    model = guesses(truth(EVEN), 0.5, UNEVEN, seed=3)
    found, after, before = judge(model, source, EVEN, noise=0), model.argmax(-1), source.argmax(-1)
    chance = np.mean(after[:, None, 0] == after[None, :, 0])
    kappa = (np.mean(after[:, 0] == after[:, 1]) - chance) / (1 - chance)
    assert (found.usable, found.changed) == pytest.approx((1, np.mean(after[:, 0] != before[:, 0])))
    assert found.agreement == pytest.approx(kappa, rel=0.03)  # it is shrunk slightly
    assert found.misplaced == pytest.approx(np.mean(after[:, 0] == 0) - 0.2, abs=0.002)


@pytest.mark.parametrize("noise", [0, NOISE, 7.5])
def test_confidence_and_steadiness_count_for_nothing_if_the_predictions_are_the_same(noise):
    source = guesses(truth(EVEN), 0.6, EVEN)
    assert judge(9 * source, source, EVEN, noise).outcome == "unclear"
    assert judge(source[:, [0, 0]], source, EVEN, noise).outcome == "unclear"


def test_evening_out_is_better_only_if_the_classes_are_declared_even():
    uneven, even = (guesses(truth(shares), 0.7, shares) for shares in (UNEVEN, EVEN))
    assert "only evens out" in judge(even, uneven).reasons[0]
    outcomes = [judge(even, uneven, shares).outcome for shares in (None, EVEN, UNEVEN)]
    assert outcomes == ["unclear", "better", "worse"]


@pytest.mark.parametrize("shares", [UNEVEN, None])
def test_a_model_that_starves_a_rare_class_is_not_better_however_much_it_gains(shares):
    good, poor = (guesses(truth(UNEVEN), accuracy, UNEVEN) for accuracy in (0.9, 0.5))
    assert judge(good, poor, shares).outcome == "better"
    found = judge(good - 10 * (np.arange(5) == 4), poor, shares)
    assert (found.outcome, found.starved, found.evidence > found.threshold) == ("unclear", ("class 4",), True)
    assert any("'class 4'" in reason for reason in found.reasons)


def test_a_single_logit_is_judged_as_two_classes():
    shares = np.array([0.9, 0.1])
    good, poor = (guesses(truth(shares), accuracy, shares) for accuracy in (0.9, 0.6))
    found = judge(good[..., 1:], poor[..., 1:], shares)
    assert (found, found.outcome) == (judge(good, poor, shares), "better")


def test_a_multi_label_model_is_judged_by_its_whole_set_of_labels():
    prevalences, rng = np.array([0.5, 0.3, 0.7]), np.random.default_rng(0)
    true, guessed = prevalences - rng.random((RECORDS, 1, 3)), prevalences - rng.random((RECORDS, 2, 3))
    good, poor = (np.where(rng.random((RECORDS, 1, 1)) < known, true, guessed) for known in (0.8, 0.5))
    outcomes = [judge(model, poor, prevalences, multi_label=True).outcome for model in (good, poor - 1)]
    assert outcomes == ["better", "worse"]


def test_the_reasons_say_if_many_records_were_unusable():
    good, poor = (guesses(truth(EVEN), accuracy, EVEN) for accuracy in (0.9, 0.5))
    good[::3] = np.nan
    found = judge(good, poor, EVEN)
    assert found.usable == pytest.approx(2 / 3, abs=0.01)
    assert any("67% of the records" in reason for reason in found.reasons)


@pytest.mark.parametrize(("records", "noise"), [(20, 0), (100, 30), (RECORDS, 1e4)])
def test_too_few_records_for_the_noise_give_no_figures(records, noise):
    good, poor = (guesses(truth(EVEN), accuracy, EVEN)[:records] for accuracy in (1, 0))
    found = judge(good, poor, EVEN, noise)
    assert (found.outcome, found.changed, "too few" in found.reasons[0]) == ("unclear", None, True)


def test_a_verdict_survives_json_and_a_damaged_one_is_refused():
    source = guesses(truth(EVEN), 0.6, EVEN)
    found = judge(source + 10 * (np.arange(5) == 0), source)
    stored = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert (stored, Verdict.from_dict(stored)) == (found.to_dict(), found)
    with pytest.raises(ValueError, match="not a verdict"):
        Verdict.from_dict(stored | {"outcome": "fine"})
