"""Randomised response as a mechanism: the chances of its answers, for one task and for several."""

import math

import numpy as np
import pytest
from scipy import stats

import nvdp_jax
from nvdp_jax import Posterior
from nvdp_jax._privacy import releasing
from nvdp_jax._privacy.label_noise import LabelNoise
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._tasks import Classes, Several

ROWS = 40_000


def answers(mechanism, logits, seed=0):
    """[rows, tasks], from releases of one row."""
    mean = np.broadcast_to(
        np.pad(np.float32(logits), (0, mechanism.dim - len(logits))), (ROWS, 1, mechanism.dim)
    )
    z = np.asarray(mechanism.draw(Posterior(mean, 0 * mean), no_privacy=False, insecure_seed=seed)[0].z)[:, 0]
    assert {*np.unique(z)} == {0, 1}
    assert (z.sum(axis=1) == len(mechanism.limits.classes)).all()
    return np.stack([z[:, columns].argmax(axis=1) for columns in mechanism.limits.columns], axis=1), z


def assert_chances(found, classes, odds):
    counts = np.bincount(np.ravel_multi_index(found.T, classes), minlength=math.prod(classes))
    assert stats.chisquare(counts, ROWS * np.ravel(odds) / np.sum(odds)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("classes", "epsilon", "logits", "odds"),
    [
        ((3,), 1.0, [0, 5, 1], [1, math.e, 1]),
        ((2, 2), 2.0, [0, 1, 1, 0], [[1, 1], [math.e**2, 1]]),  # one answer for both
        ((9, 9), 2.0, [1, *[0] * 16, 1], np.outer([math.e, *[1] * 8], [*[1] * 8, math.e])),  # one for each
    ],
)
def test_no_answer_is_more_than_exp_epsilon_times_as_likely_as_another(classes, epsilon, logits, odds):
    mechanism = Mechanism.response(epsilon, classes)
    assert (mechanism.record().epsilon, mechanism.record().delta, mechanism.cost().epsilon) == (
        epsilon,
        0,
        epsilon,
    )
    assert np.max(odds) / np.min(odds) == pytest.approx(math.exp(epsilon))
    found, z = answers(mechanism, logits)
    assert_chances(found, classes, odds)
    one_hot = np.asarray(
        mechanism.noiseless(Posterior(*[np.pad(logits, (0, mechanism.dim - len(logits)))[None, None]] * 2)).z
    )
    np.testing.assert_allclose(mechanism.unbiased(z[:, None]).mean(axis=0), one_hot[0, 0], atol=0.05)


@pytest.mark.parametrize("logits", [[0, 0, 0], [np.nan, 9, 0], [np.inf, 0, 0]])
def test_an_unusable_row_answers_uniformly(logits):
    with np.errstate(invalid="ignore"):
        assert_chances(answers(Mechanism.response(8.0, (3,)), logits)[0], (3,), [1, 1, 1])


def test_a_persons_rows_share_the_epsilon_and_each_release_has_new_noise():
    mechanism = Mechanism.response(2.0, (2,)).per_person(4)
    assert mechanism.record().epsilon == 2
    assert_chances(answers(mechanism, [1, 0])[0], (2,), [math.exp(0.5), 1])
    assert (answers(mechanism, [1, 0], None)[0] != answers(mechanism, [1, 0], None)[0]).any()


def test_label_columns_share_the_label_epsilon():
    noise = LabelNoise(Several(("a", "b"), (Classes(("x", "y")),) * 2), 2.0)
    assert_chances(
        noise.draw([("y", "x")] * ROWS, insecure_seed=0), (2, 2), np.outer([1, math.e], [math.e, 1])
    )
    assert_chances(noise.draw([(None, "x")] * ROWS, insecure_seed=0), (2, 2), np.outer([1, 1], [math.e, 1]))
    assert noise.cost(1).epsilon == 2


def test_a_release_made_in_parts_keeps_its_order_and_repeats_no_noise(monkeypatch):
    monkeypatch.setattr(releasing, "_VALUES_PER_DRAW", 16)
    mean = np.tile(np.eye(4)[:, None], (5, 1, 1))[:19]
    z = np.asarray(
        nvdp_jax.release(
            Posterior(mean, 0 * mean), nvdp_jax.Cap(slots=1, dim=4, epsilon=12), insecure_seed=0
        ).z
    )
    assert (z.argmax(axis=-1) == mean.argmax(axis=-1)).all()
    assert len(np.unique(z, axis=0)) == 19
