import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import dp_jax

MECHANISM = dp_jax.Gaussian(clip_norm=0.5, noise_multiplier=1.0, batch_size=8, insecure_seed=0)
TX = dp_jax.private_mean(MECHANISM)
GRAD = dp_jax.clipped_grad(lambda w, x: jnp.tanh(w @ x), MECHANISM, microbatch_size=2)
PARAMS = jnp.full(4, 0.1)
BATCH = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def on_two_devices(fn, *in_specs):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=P()))


def test_examples_are_clipped_before_devices_are_summed_and_noise_is_added_once():
    def step(params, state, batch):
        return TX.update(jax.lax.psum(GRAD(params, batch), "data"), state)[0]

    sharded = on_two_devices(step, P(), P(), P("data"))(PARAMS, TX.init(PARAMS), BATCH)
    np.testing.assert_allclose(sharded, TX.update(GRAD(PARAMS, BATCH), TX.init(PARAMS))[0], atol=1e-4)


def test_noising_one_devices_share_is_refused():
    step = on_two_devices(
        lambda params, state, batch: TX.update(GRAD(params, batch), state)[0], P(), P(), P("data")
    )
    with pytest.raises(ValueError, match="psum"):
        step(PARAMS, TX.init(PARAMS), BATCH)


def test_a_key_for_each_replica_is_refused():
    with pytest.raises(ValueError, match="outside shard_map"):
        on_two_devices(TX.init, P())(PARAMS)


def test_clipping_a_shard_of_the_parameters_is_refused():
    with pytest.raises(ValueError, match="whole gradient's norm"):
        on_two_devices(GRAD, P("data"), P())(PARAMS, BATCH[:, :2])


def test_init_works_under_a_mesh():
    tx = dp_jax.private_mean(dp_jax.Gaussian(clip_norm=0.5, noise_multiplier=1.0, batch_size=8))
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        assert not np.array_equal(tx.init(PARAMS).secret_noise_key, tx.init(PARAMS).secret_noise_key)
