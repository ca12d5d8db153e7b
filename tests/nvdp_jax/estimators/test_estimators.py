"""The closed forms, against scikit-learn and against simulation."""

import numpy as np
import pytest
from sklearn import decomposition, discriminant_analysis, linear_model

from nvdp_jax import Posterior
from nvdp_jax._estimators import class_shares, clean_head, projection, response_decoding
from nvdp_jax._estimators.response_decoding import Confusion
from nvdp_jax._privacy.mechanisms import Mechanism

SHARES = np.array([0.8, 0.17, 0.03])
CONFUSED = np.array([[0.9, 0.08, 0.02], [0.2, 0.7, 0.1], [0.1, 0.3, 0.6]])  # [true, predicted]


@pytest.mark.parametrize(("redraw", "measured", "count_noise"), [(0.0, 60, 0), (0.6, 60, 0), (0.1, 400, 15)])
def test_intervals_hold_uneven_shares_and_are_not_needlessly_wide(redraw, measured, count_noise):
    random, held, errors, widths = np.random.default_rng(0), [], [], []
    for _ in range(500):
        counts = random.multinomial(measured, CONFUSED).T + random.normal(0, count_noise, (3, 3))
        counter = class_shares.counter(np.eye(3), np.maximum(counts, 0), count_noise)
        sizes = random.multinomial(1000, SHARES)
        answers = random.multinomial(sizes, (1 - redraw) * CONFUSED + redraw / 3).sum(axis=0)
        unbiased = (np.repeat(np.eye(3), answers, axis=0) - redraw / 3) / (1 - redraw)
        estimate, low, high = np.transpose(
            class_shares.shares(counter.one_hot_estimates(unbiased), counter.variances)
        )
        assert estimate.sum() == pytest.approx(1)
        assert ((low >= 0) & (low <= estimate) & (estimate <= high) & (high <= 1)).all()
        held.append((low <= sizes / 1000) & (sizes / 1000 <= high))
        errors.append(estimate - sizes / 1000)
        widths.append(high - low)
    assert np.mean(held, axis=0).min() >= 0.92
    assert np.mean(widths, axis=0)[0] < 1.5 * 2 * 1.96 * np.std(errors, axis=0)[0]


def test_a_class_that_was_never_seen_may_still_be_there():
    _, unseen = class_shares.shares(np.tile([1.0, 0.0], (100, 1)))
    assert unseen == pytest.approx((0, 0, 0.03), abs=0.005)  # the rule of three


def test_classes_that_the_vectors_cannot_tell_apart_have_no_counter():
    assert class_shares.counter(np.eye(3), np.array([[5.0, 5, 0], [1, 1, 0], [0, 0, 9]])) is None
    assert class_shares.counter(np.array([[0.0], [1], [2]]), np.eye(3)) is None


def test_an_answer_is_overruled_only_when_a_common_class_outweighs_it():
    def decoded(counts, redraw, noise=0.0):
        counts = np.array(counts, float)
        return (
            response_decoding.answer_logits(Confusion(counts, noise), counts.sum(axis=0), redraw)
            .argmax(axis=1)
            .tolist()
        )

    assert decoded([[810, 10], [90, 90]], redraw=0.6) == [0, 0]
    assert decoded([[900, 5], [9, 90]], redraw=0.01) == [0, 1]
    assert decoded([[500, 80], [60, 360]], redraw=0.95) == [0, 1]  # nearly balanced
    assert decoded([[0, 9], [14, 0]], redraw=0.5, noise=30) == [0, 1]  # nothing but noise


def test_the_accuracy_of_leaving_rare_classes_out():
    true = np.repeat(np.arange(12), [50, 40, *[1] * 10])
    found = response_decoding.accuracy_with_fewer_answers(np.eye(12)[true], true, 1.0)
    assert found == pytest.approx(0.9 * np.e / (np.e + 1))


def test_the_projection_is_half_whitened_principal_components():
    means = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 2, 1, 1] + 2
    centre, matrix = projection.fit(means, 7)
    peer = decomposition.PCA().fit(means / np.linalg.norm(means, axis=1, keepdims=True))
    expected = peer.components_.T * (peer.explained_variance_ / peer.explained_variance_[0]) ** -0.25
    np.testing.assert_allclose(np.abs(matrix), np.abs(np.pad(expected, ((0, 0), (0, 2)))), atol=1e-5)
    np.testing.assert_allclose(centre, peer.mean_, atol=1e-6)
    with pytest.raises(ValueError, match="rows that differ"):
        projection.fit(np.ones((9, 5)), 2)


def test_a_head_from_noisy_rows_is_close_to_that_of_the_clean_ones():
    random = np.random.default_rng(0)
    true = random.choice(3, 60_000, p=[0.6, 0.3, 0.1])
    clean = random.normal(size=(len(true), 4)) @ random.normal(size=(4, 4)) + 2 * np.eye(3, 4)[true]
    clean /= np.linalg.norm(clean, axis=1, keepdims=True)
    cap = Mechanism.calibrate("cap", 4.0, delta=0, slots=1, dim=4)
    noisy = cap.unbiased(cap.draw(Posterior(*[clean[:, None]] * 2), no_privacy=False, insecure_seed=0)[0].z)

    kernel, bias = clean_head.fit(
        noisy, np.eye(3)[true] + random.normal(size=(len(true), 3)) / 2, np.cov(clean.T)
    )
    peer = discriminant_analysis.LinearDiscriminantAnalysis().fit(clean, true)
    assert np.mean((clean @ kernel + bias).argmax(axis=1) == peer.predict(clean)) > 0.96

    scores = clean @ [1, -1, 0.5, 0] + 0.3
    kernel, bias = clean_head.fit(noisy, scores[:, None], np.cov(clean.T))
    expected = linear_model.LinearRegression().fit(clean, scores).predict(clean)
    assert np.std((clean @ kernel + bias)[:, 0] - expected) < 0.06 * scores.std()


@pytest.mark.parametrize(("name", "slots"), [("cap", 1), ("cap", 2), ("gaussian", 1)])
def test_a_release_corrects_a_wrong_public_covariance_only_as_far_as_its_noise_allows(name, slots):
    mechanism = Mechanism.calibrate(name, 8.0, delta=1e-5, slots=slots, dim=3)
    directions = np.random.default_rng(0).normal(size=(30_000, slots, 3)) * [3, 1, 1] + 1
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    posterior = mechanism.squash(Posterior(directions, 0 * directions, 0 * directions[..., 0]))
    true = np.cov(np.reshape(posterior.mean, (len(directions), -1)).T)
    noisy = mechanism.unbiased(mechanism.draw(posterior, no_privacy=False, insecure_seed=0)[0].z)
    wrong = np.eye(len(true)) * true.diagonal().mean()
    corrected = clean_head.updated_covariance(wrong, *mechanism.clean_covariance(noisy))
    assert np.linalg.norm(corrected - true) < 0.2 * np.linalg.norm(wrong - true)
    few, error = mechanism.clean_covariance(noisy[:30])
    assert np.linalg.norm(clean_head.updated_covariance(true, few, error) - true) < 0.7 * np.linalg.norm(
        few - true
    )
