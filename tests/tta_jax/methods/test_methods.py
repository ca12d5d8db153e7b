import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tta_jax
from tta_jax._methods import losses, tile_shuffle

LOGITS = jnp.array([[4, 1, 0, -1], [0.5, 0.2, -0.3, 0.1]])
SHUFFLED = jnp.array([[1, 2, 0, -1], [0.6, 0, 0.1, -0.2]])
METHODS = {
    "tent": tta_jax.tent(),
    "sar": tta_jax.sar(),
    "eata": tta_jax.eata(),
    "deyo": tta_jax.deyo(),
    "come": tta_jax.come(),
    "deyo-come": tta_jax.deyo(come=True),
}


@pytest.mark.parametrize(
    ("name", "row", "value", "gradient"),
    [
        ("tent", 0, 0.31063893, [-0.22186219, 0.12791539, 0.06409777, 0.02984904]),
        ("tent", 1, 1.34808213, [-0.10386315, 0.00075180, 0.07899717, 0.02411419]),
        ("sar", 0, 0.31063893, [-0.22186219, 0.12791539, 0.06409777, 0.02984904]),
        ("sar", 1, 1.34808213, [-0.10386315, 0.00075180, 0.07899717, 0.02411419]),
        ("eata", 0, 0.39643419, [-0.28313824, 0.16324429, 0.08180091, 0.03809303]),
        ("eata", 1, 0.60964318, [-0.04697003, 0.00033998, 0.03572489, 0.01090516]),
        ("deyo", 0, 1.01792361, [-0.72701373, 0.41916218, 0.21004011, 0.09781144]),
        ("deyo", 1, 1.91222793, [-0.14732784, 0.00106641, 0.11205593, 0.03420550]),
        ("come", 0, 0.52814707, [-0.05688572, 0.18388884, 0.05758952, -0.04365405]),
        ("come", 1, 1.41918873, [0.02077738, 0.06620868, 0.10435408, 0.07675796]),
        ("deyo-come", 0, 1.59891376, [-0.17221598, 0.55670554, 0.17434666, -0.13215838]),
        ("deyo-come", 1, 1.96903978, [0.02882738, 0.09186059, 0.14478506, 0.10649709]),
    ],
)
def test_weighted_losses_gradients_and_filters_match_float64_values(name, row, value, gradient):
    method = METHODS[name]
    score = jax.jit(jax.value_and_grad(method.score, has_aux=True))
    (loss, keep), grad = score(LOGITS[row], SHUFFLED[row] if method.grid else None)
    np.testing.assert_allclose([loss, *grad], [value, *gradient], atol=2e-6)
    assert keep == (row == 0 or name in ("tent", "come"))


def test_deyo_drops_a_confident_prediction_that_survives_shuffling():
    assert not METHODS["deyo"].score(LOGITS[0], LOGITS[0])[1]


@pytest.mark.parametrize("loss", [losses.entropy, losses.opinion_entropy])
def test_losses_have_finite_gradients_at_zero_and_at_huge_logits(loss):
    assert np.isfinite(jax.vmap(jax.grad(loss))(jnp.array([[0.0, 0, 0], [3e4, -3e4, 0]]))).all()


def test_a_class_ruled_out_by_minus_infinity_is_ignored():
    gradient = jax.grad(losses.entropy)(jnp.append(LOGITS[0], -jnp.inf))
    np.testing.assert_allclose(gradient, [*jax.grad(losses.entropy)(LOGITS[0]), 0], atol=1e-6)


def test_a_single_logit_is_two_classes():
    p = 1 / (1 + np.exp(-1.5))
    assert losses.entropy(jnp.array([1.5])) == pytest.approx(-p * np.log(p) - (1 - p) * np.log(1 - p))
    assert jax.grad(losses.opinion_entropy)(jnp.array([3.0])) < -0.05


def test_tiles_move_whole():
    image = jnp.arange(8 * 12 * 3.0).reshape(8, 12, 3)
    shuffled = tile_shuffle.shuffle_tiles(jax.random.key(0), image, 4)

    def tiles(x):
        return [x[i : i + 2, j : j + 3].tolist() for i in range(0, 8, 2) for j in range(0, 12, 3)]

    assert tiles(shuffled) != tiles(image)
    assert sorted(tiles(shuffled)) == tiles(image)
    assert tile_shuffle.shuffle_tiles(jax.random.key(0), image[:7], 4).shape == (7, 12, 3)
    with pytest.raises(ValueError, match="needs a batch of images"):
        tile_shuffle.shuffle_tiles(jax.random.key(0), image[0, 0], 4)
