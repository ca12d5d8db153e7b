"""The default on classes and labels that are rare, in Gaussian clusters whose best classifier is known."""

import contextlib
import dataclasses
import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dp_jax
import tta_jax
from tta_jax._default import conditions

GAP = 3.0  # between the means of a label's two clusters, in standard deviations
PREVALENCES = (0.02, 0.1, 0.3)


def apply(params, x):
    x = x * params["norm"]["scale"] + params["norm"]["bias"]
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def model(kernel, bias):
    norm = {"scale": np.ones(len(kernel)), "bias": np.zeros(len(kernel))}
    return jax.tree.map(jnp.float32, {"norm": norm, "head": {"kernel": kernel, "bias": bias}})


def yes_or_no(prevalences, two_logits=False):
    """The Bayes classifier for `labelled`."""
    kernel, bias = GAP * np.eye(len(prevalences)), np.log(prevalences) - np.log1p(-np.array(prevalences))
    return model(kernel * [-0.5, 0.5], bias * [-0.5, 0.5]) if two_logits else model(kernel, bias)


def labelled(prevalences, batches=50):
    rng = np.random.default_rng(0)
    truth = rng.random((batches, 64, len(prevalences))) < prevalences
    return np.float32(GAP * (truth - 0.5) + rng.normal(size=truth.shape)), truth


def build(epsilon=4.0, records=3200, classes=2, **options):
    return tta_jax.default_adapter(
        apply, epsilon=epsilon, delta=1e-6, records=records, classes=classes, insecure_seed=0, **options
    )


@functools.cache
def adapting(**options):
    """A function from a model and a stream to the adapted model."""
    adapter = build(**options)
    scan = jax.jit(lambda params, state, x: jax.lax.scan(functools.partial(adapter.step, params), state, x))
    return lambda params, stream: adapter.merge(params, scan(params, adapter.init(params), stream)[0])


def said(params, x):
    logits = np.asarray(apply(params, x))
    return (logits if logits.shape == x.shape else np.diff(logits)) > 0


def recall(params, x, truth):
    return np.mean(said(params, x), axis=(0, 1), where=truth)


@pytest.mark.parametrize(("records", "has_bias"), [(3200, True), (3200, False), (448, True)])
def test_a_screen_keeps_its_recall_without_shares(records, has_bias):
    for prevalence in (0.02, 0.1):
        params, (x, truth) = yes_or_no([prevalence]), labelled([prevalence], 500)
        params |= {} if has_bias else {"twin": params["head"]}
        adapted = adapting(records=records)(params, x[: records // 64] - 0.5)
        assert recall(adapted, x - 0.5, truth) >= recall(params, x - 0.5, truth) - 0.002


def test_a_short_stream_of_two_even_classes_is_still_learned_from():
    params = yes_or_no([0.5])
    assert adapting(records=448)(params, labelled([0.5], 7)[0])["norm"]["scale"] > 1.005


@pytest.mark.parametrize(
    ("prevalence", "two_logits", "records", "epsilon"), [(0.02, False, 3200, 1.0), (0.1, True, 448, 4.0)]
)
def test_shares_win_back_recall_without_calling_everything_positive(prevalence, two_logits, records, epsilon):
    params, (x, truth) = yes_or_no([prevalence], two_logits), labelled([prevalence], 500)
    adapt = adapting(epsilon=epsilon, records=records, class_shares=(1 - prevalence, prevalence))
    clean, shifted = recall(params, x, truth), recall(params, x - 1, truth)
    adapted = adapt(params, x[: records // 64] - 1)
    assert shifted < clean - 0.25
    assert recall(adapted, x - 1, truth) > (clean + shifted) / 2
    assert said(adapted, x - 1).mean() < 2.5 * prevalence

    flooded = adapt(params, x[: records // 64] + 2.5)
    assert said(params, x + 2.5).mean() > 0.35 > 0.3 > said(flooded, x + 2.5).mean()
    assert recall(flooded, x + 2.5, truth) > clean


@pytest.mark.parametrize("shares", [None, PREVALENCES])
def test_every_label_of_a_multi_label_model_gains_recall_when_contrast_falls(shares):
    params, (x, truth) = yes_or_no(PREVALENCES), labelled(PREVALENCES, 500)
    x = 0.6 * (x + GAP / 2) - GAP / 2
    adapted = adapting(classes=3, multi_label=True, class_shares=shares)(params, x[:50])
    assert np.all(recall(adapted, x, truth) > recall(params, x, truth) + (0.3 if shares else 0))
    assert np.all(said(adapted, x).mean(axis=(0, 1)) < 2 * np.array(PREVALENCES))
    assert np.all(adapted["norm"]["scale"] > 1)


def test_a_network_whose_logits_are_very_sensitive_is_not_pushed_far():
    """It computes the same function as the usual one, but each parameter has ten times the effect."""
    params, x = yes_or_no(PREVALENCES), labelled(PREVALENCES)[0]
    params = params | {"norm": {"scale": jnp.full(3, 0.1), "bias": jnp.zeros(3)}}
    params["head"] = params["head"] | {"kernel": 10 * params["head"]["kernel"]}
    adapted = adapting(classes=3, multi_label=True, class_shares=None)(params, x)
    assert np.abs(apply(adapted, x) - apply(params, x)).mean() < 1


def test_shares_restore_the_rare_ones_among_several_classes():
    shares, rng = (0.65, 0.25, 0.07, 0.03, 0.0), np.random.default_rng(0)
    params = model(GAP * np.eye(5), np.log(np.maximum(shares, 0.03)))
    truth = rng.choice(5, (200, 64), p=shares)
    x = np.float32(GAP * np.eye(5)[truth] + rng.normal(size=(200, 64, 5)) + [0.5, 0, -1.5, -1.5, 3])
    adapted = adapting(classes=5, class_shares=shares)(params, x[:50])
    before, after = (np.asarray(apply(p, x)).argmax(-1) == truth for p in (params, adapted))
    assert after.mean() > before.mean() + 0.05
    for rare in (2, 3):
        assert after[truth == rare].mean() > before[truth == rare].mean() + 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_shares": [0.5, 0.5], "balanced": True}, "not both"),
        ({"class_shares": [0.2, 0.3, 0.5]}, "one share for each of the 2 classes"),
        ({"class_shares": {"ill": 0.1}}, "must be a sequence of numbers"),
        ({"class_shares": [98, 2]}, "add up to 100, but must add up to 1"),
        ({"class_shares": [1.1, -0.1]}, "between 0 and 1, got 1.1"),
        ({"class_shares": [0.1, np.nan], "multi_label": True}, "between 0 and 1, got nan"),
    ],
)
def test_bad_shares_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_even_shares_are_the_same_as_declaring_balance():
    declared, balanced = build(classes=3, class_shares=[0.333] * 3), build(classes=3, balanced=True)
    assert dataclasses.replace(declared._rule, select=balanced._rule.select) == balanced._rule


@pytest.mark.parametrize(
    ("classes", "records", "has_bias", "reason"),
    [
        (41, 10**4, True, "has 41 classes"),
        (3, 100, True, "has 100 records, and shares need 128"),
        (3, 10**4, False, "no single dense layer"),
        (2, 10**4, False, "no single dense layer"),
        (3, 128, True, None),
        (2, 64, True, None),
    ],
)
def test_shares_are_said_to_be_unused_exactly_where_they_change_nothing(classes, records, has_bias, reason):
    params = model(np.eye(classes), np.zeros(classes))
    params |= {} if has_bias else {"twin": params["head"]}
    shares = np.arange(1, classes + 1) / np.arange(1, classes + 1).sum()
    with pytest.warns(UserWarning, match=reason) if reason and has_bias else contextlib.nullcontext():
        adapter = build(classes=classes, records=records, class_shares=shares)
    found = conditions.why_shares_are_unused(
        params,
        noise_multiplier=adapter.privacy.noise_multiplier,
        records=records,
        classes=classes,
        multi_label=False,
    )
    assert reason in found if reason else found is None
    assert (("head", "bias") in adapter.trainable_paths(params)) == (reason is None)


def test_a_declared_balance_needs_a_longer_stream_than_shares():
    why = functools.partial(
        conditions.why_shares_are_unused, yes_or_no([0.1]), noise_multiplier=1.0, classes=2, multi_label=False
    )
    assert why(records=511) is why(records=512, balanced=True) is None
    assert "need 512" in why(records=511, balanced=True)


@pytest.mark.parametrize("options", [{"balanced": True}, {"class_shares": (0.9, 0.1)}])
def test_a_window_finished_after_one_record_hardly_moves_the_model(options):
    adapter, params, x = build(epsilon=1.0, **options), yes_or_no([0.1]), labelled([0.1])[0] - 1
    state, _ = jax.lax.scan(functools.partial(adapter.step, params), adapter.init(params), x)
    finished = jax.jit(lambda state: adapter._finish(params, adapter.step(params, state, x[0, :1])[0]))(state)
    before, after = (adapter.merge(params, s)["head"]["bias"] for s in (state, finished))
    assert before > params["head"]["bias"] + 2
    assert 0 < abs(after - before) < 0.3


@pytest.mark.parametrize(
    ("records", "fields"),
    [
        (3200, {"optimizer": [], "memory": ["trial", "smooth", "applied", "evidence", "updates"]}),
        (448, {"optimizer": ["0", "1"], "memory": None}),
    ],
)
def test_the_saved_state_of_two_classes_keeps_its_released_fields(records, fields):
    params = yes_or_no([0.1])
    saved = flax.serialization.to_state_dict(dp_jax.without_secrets(build(records=records).init(params)))
    assert {name: saved[name] if saved[name] is None else list(saved[name]) for name in fields} == fields
    assert optax.tree.size(saved["adapted"]) == (3 if records == 3200 else 2)
