import jax
import numpy as np
import optax
import pytest

import dp_jax
import tta_jax


def apply(params, images):
    return (images * params["norm"]["scale"]).mean(axis=(1, 2))


@pytest.mark.parametrize("privacy", [None, dp_jax.Gaussian(clip_norm=1, noise_multiplier=1, batch_size=12)])
@pytest.mark.parametrize(("side", "chosen", "passes"), [(224, None, [6]), (224, 4, [3]), (32, None, [])])
def test_large_images_go_through_a_cpu_two_at_a_time_unless_a_size_is_given(privacy, side, chosen, passes):
    adapter = tta_jax.adapter(apply, tta_jax.tent(), optax.sgd(1), privacy=privacy, microbatch_size=chosen)
    params, images = {"norm": {"scale": np.ones(3, np.float32)}}, np.zeros((12, side, side, 3), np.float32)
    equations = jax.make_jaxpr(adapter.step)(params, adapter.init(params), images).eqns
    loops = [each for each in equations if each.primitive.name == "scan"]
    over_images = [loop for loop in loops if any(side in atom.aval.shape for atom in loop.invars)]
    assert [loop.params["length"] for loop in over_images] == passes
