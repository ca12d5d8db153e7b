"""Clip norms for groups of parameters, against clipping in NumPy and dp-accounting."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from flax import nnx

import dp_jax
from dp_jax import ClipGroups
from dp_jax._audit import canaries

NORMS = {"body": 2.0, "head": 0.25}
LABELS = {"table": "body", "dense": {"kernel": "head", "bias": "body"}}
GROUPS = ClipGroups(NORMS, LABELS)
CLIP_ONLY = dp_jax.ClipOnly(clip_norm=GROUPS, batch_size=1)
RANDOM = np.random.default_rng(0)
# Both matrices are large enough for ghost clipping.
PARAMS = jax.tree.map(
    lambda x: np.float32(RANDOM.normal(size=x.shape) / 4),
    {"table": np.empty((40, 32)), "dense": {"kernel": np.empty((32, 32)), "bias": np.empty(32)}},
)
BATCH = {"tokens": RANDOM.integers(0, 40, (5, 3)), "weight": np.float32([0.001, 0.1, 1, 10, 100])}


def loss(params, row):
    hidden = jnp.take(params["table"], row["tokens"], axis=0).sum(axis=0)
    return row["weight"] * jnp.sum(jnp.tanh(hidden @ params["dense"]["kernel"] + params["dense"]["bias"]))


def clipped_by_hand(grads, rows):
    bias, kernel, table = (np.float64(x)[rows] for x in jax.tree.leaves(grads))
    body = np.minimum(1, 2.0 / np.sqrt((table**2).sum((1, 2)) + (bias**2).sum(1)))
    head = np.minimum(1, 0.25 / np.sqrt((kernel**2).sum((1, 2))))
    return {
        "table": np.tensordot(body, table, 1),
        "dense": {"kernel": np.tensordot(head, kernel, 1), "bias": body @ bias},
    }


def assert_close(found, expected, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), found, expected)


def mean_of(tx, grads, params=PARAMS):
    return jax.jit(tx.update)(grads, tx.init(params))[0]


@pytest.fixture(scope="module")
def grads():
    return jax.device_get(jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(PARAMS, BATCH))


@pytest.mark.parametrize(("ghost_clipping", "microbatch_size"), [(True, 2), (False, None)])
def test_each_group_is_clipped_to_its_own_norm(grads, ghost_clipping, microbatch_size):
    grad = dp_jax.clipped_grad(
        loss, CLIP_ONLY, ghost_clipping=ghost_clipping, microbatch_size=microbatch_size
    )
    clipped = jax.jit(grad)(PARAMS, BATCH, mask=np.arange(5) != 3)
    assert_close(clipped.total, clipped_by_hand(grads, [0, 1, 2, 4]))


def test_a_record_that_is_not_finite_in_one_group_counts_as_zero_in_all(grads):
    spoilt = jax.tree.map(np.copy, grads)
    spoilt["dense"]["kernel"][1, 0, 0], spoilt["dense"]["bias"][4, 0] = np.nan, np.inf
    assert_close(mean_of(dp_jax.clipped_mean(CLIP_ONLY), spoilt), clipped_by_hand(grads, [0, 2, 3]))


@pytest.mark.parametrize(
    ("shares", "ratio"), [(None, 1), ({"body": 1, "head": 1}, 8), ({"body": 0.1, "head": 0.9}, 24)]
)
def test_the_groups_noise_composes_to_the_reported_epsilon_by_dp_accounting(monkeypatch, shares, ratio):
    monkeypatch.setattr("dp_jax._random.normal_noise.normal", lambda key, size: (key, jnp.ones(size)))
    groups, zeros = ClipGroups(NORMS, ["body", "head"], shares=shares), [np.float32(0)] * 2
    mechanism = dp_jax.Gaussian.calibrate(2.0, delta=1e-6, clip_norm=groups, batch_size=1)
    deviations = np.float64(mean_of(dp_jax.private_mean(mechanism), dp_jax.ClippedSum(zeros, groups), zeros))
    body, head = (
        privacy_loss_distribution.from_gaussian_mechanism(
            deviation, sensitivity=2 * norm, value_discretization_interval=1e-3
        )
        for deviation, norm in zip(deviations, NORMS.values(), strict=True)
    )
    peer = body.compose(head).get_epsilon_for_delta(1e-6)
    # The deviations are read from values that were rounded to the noise's grid.
    assert mechanism.epsilon(delta=1e-6) == pytest.approx(peer, rel=1e-3)
    assert deviations[0] / deviations[1] == pytest.approx(ratio, rel=1e-3)


def test_a_plan_clips_and_adds_noise_by_group(monkeypatch, grads):
    monkeypatch.setattr("accounting._epsilon.poisson.calibrate", lambda *_, **__: 0.001)
    plan = dp_jax.Plan(
        records=5,
        batch_size=5,
        epochs=1,
        adjacency="add_remove",
        epsilon=1.0,
        delta=1e-5,
        clip_norm=ClipGroups(NORMS, LABELS, shares={"body": 1, "head": 1}),
        insecure_seed=0,
    )
    mean = mean_of(plan.private_mean(), jax.jit(plan.clipped_grad(loss))(PARAMS, next(plan.batches(BATCH))))
    noise = jax.tree.map(lambda x, total: 5 * np.asarray(x) - total, mean, clipped_by_hand(grads, slice(5)))
    found = [np.sqrt(np.mean(x**2)) for x in (noise["table"], noise["dense"]["kernel"])]
    assert found == pytest.approx([0.001 * norm * math.sqrt(2) for norm in NORMS.values()], rel=0.1)


@pytest.mark.parametrize(
    "other",
    [
        math.hypot(*NORMS.values()),
        ClipGroups(NORMS | {"head": 0.5}, LABELS),
        ClipGroups(NORMS, {"table": "body", "dense": "head"}),
    ],
    ids=["one norm", "other norms", "other labels"],
)
def test_a_sum_that_was_clipped_with_other_groups_is_refused(other):
    tx = dp_jax.private_mean(dp_jax.Gaussian(clip_norm=GROUPS, noise_multiplier=1.0, batch_size=1))
    with pytest.raises(ValueError, match="same mechanism"):
        tx.update(dp_jax.ClippedSum(PARAMS, other), tx.init(PARAMS))


@pytest.mark.parametrize("layers", [1, 12])
def test_the_audits_canaries_fit_the_labels_and_fill_every_group_or_the_quietest(layers):
    groups = ClipGroups(NORMS, {"layers": ["body"] * layers, "head": "head"}, shares={"body": 1, "head": 1})
    model = canaries.Model(groups)
    dp_jax.clipped_mean(dp_jax.ClipOnly(clip_norm=groups, batch_size=2)).init(model.params())
    pairs = canaries.gradients(model, rows=2, uses=1, replace=True)
    for name, expected in [("the first step", [2000, 250]), ("one group", [0, 250])]:
        rows = pairs[f"a long gradient in {name}"][0].batches
        squares = [
            sum(np.sum(x[0, 0] ** 2) for x in jax.tree.leaves(rows[key])) for key in ("layers", "head")
        ]
        assert np.sqrt(squares) == pytest.approx(expected)


def test_groups_are_a_fixed_setting_whatever_becomes_of_their_arguments():
    norms, labels = dict(reversed(NORMS.items())), dict(LABELS)
    groups = ClipGroups(norms, labels)
    norms["head"], labels["table"] = 9.0, "head"
    assert len({CLIP_ONLY, dataclasses.replace(CLIP_ONLY, clip_norm=groups)}) == 1


def test_a_dictionary_labels_an_nnx_state():
    params = nnx.State({"kernel": nnx.Param(np.float32([0])), "bias": nnx.Param(np.float32([0]))})
    tx = dp_jax.clipped_mean(dp_jax.ClipOnly(clip_norm=ClipGroups(NORMS, LABELS["dense"]), batch_size=1))
    mean = mean_of(tx, jax.tree.map(lambda x: x[None] + 9, params), params)
    assert_close([mean["kernel"][...], mean["bias"][...]], [0.25, 2.0], atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"table": "body", "dense": {"kernel": "head"}}, "'dense/bias' has no label"),
        ({"table": "body", "dense": "head", "tabel": "head"}, "at 'tabel', where there is no parameter"),
    ],
)
def test_labels_that_do_not_fit_the_parameters_are_named(labels, cause):
    mechanism = dp_jax.Gaussian(clip_norm=ClipGroups(NORMS, labels), noise_multiplier=1.0, batch_size=1)
    with pytest.raises(ValueError, match=cause):
        dp_jax.private_mean(mechanism).init(PARAMS)
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(dp_jax.clipped_grad(loss, mechanism), PARAMS, BATCH)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"clip_norms": [2.0, 0.25]}, "clip_norms must be a dictionary"),
        ({"clip_norms": NORMS | {"head": 0}}, r"clip_norms\['head'\]"),
        ({"clip_norms": NORMS | {"head": 1e-200}}, r"clip_norms\['head'\] must lie between"),
        ({"clip_norms": {"body": 1.0}}, "labels has the groups"),
        ({"labels": "body"}, "labels has the groups"),
        ({"labels": lambda params: params}, "map_with_path"),
        ({"shares": {"body": 1.0}}, "shares has the groups"),
        ({"shares": {"body": 1.0, "head": 0}}, r"shares\['head'\]"),
        ({"shares": {"body": 1e-6, "head": 1}, "clip_norms": NORMS | {"body": 1e9}}, "root of its share"),
    ],
)
def test_bad_settings_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        ClipGroups(**{"clip_norms": NORMS, "labels": LABELS} | changes)
