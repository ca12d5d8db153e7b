import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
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


def loss(params, x):
    return jnp.tanh(x @ params["first"]).sum() * params["second"]


MODEL = {"first": np.random.default_rng(1).normal(size=(32, 32)).astype(np.float32), "second": np.float32(1)}
ROWS = np.random.default_rng(2).normal(size=(64, 32)).astype(np.float32)


def eight(kind):
    return jax.make_mesh((8,), ("data",), axis_types=(kind,))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("microbatch_size", [None, 16, 5])
def test_eight_devices_give_one_devices_sum_and_one_noise(kind, microbatch_size):
    grad = dp_jax.clipped_grad(
        lambda *a: (loss(*a),) * 2, MECHANISM, microbatch_size=microbatch_size, has_aux=True
    )

    @jax.jit
    def step(params, state, batch, mask):
        clipped, losses = grad(params, batch, mask=mask)
        return clipped.total, losses, *TX.update(clipped, state)

    mask, mesh = np.arange(64) % 3 > 0, eight(kind)
    alone = step(MODEL, TX.init(MODEL), ROWS, mask)
    inputs = (
        *dp_jax.replicate((MODEL, TX.init(MODEL)), mesh),
        jax.device_put(ROWS, NamedSharding(mesh, P("data"))),
        mask,
    )
    shared = step(*inputs)
    for one, many in zip(jax.tree.leaves(alone), jax.tree.leaves(shared), strict=True):
        np.testing.assert_allclose(one, many, atol=1e-4)  # one step of the noise's grid is 6e-5
    for leaf in jax.tree.leaves(shared[2:]):
        assert all(np.array_equal(shard.data, leaf) for shard in leaf.addressable_shards)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_does_an_eighth_of_the_work(kind):
    grad = jax.jit(dp_jax.clipped_grad(loss, MECHANISM, microbatch_size=32))
    rows = jax.device_put(ROWS, NamedSharding(eight(kind), P("data")))
    one, each = (grad.lower(MODEL, batch).compile().cost_analysis()["flops"] for batch in (ROWS, rows))
    assert each < one / 6


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_parameters_split_under_jit_are_clipped_by_their_whole_norm(kind):
    step = jax.jit(
        lambda params, state: TX.update(dp_jax.clipped_grad(loss, MECHANISM)(params, ROWS), state)[0]
    )
    mesh = eight(kind)
    split = MODEL | {"first": jax.device_put(MODEL["first"], NamedSharding(mesh, P(None, "data")))}
    expected = step(MODEL, TX.init(MODEL))["first"]
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(step(split, TX.init(MODEL))["first"], expected, atol=1e-4)


def test_a_plan_trains_alike_on_one_device_and_on_eight():
    def train(mesh, manual=False):
        plan = dp_jax.Plan(
            records=64,
            batch_size=16,
            epochs=1,
            adjacency="add_remove",
            epsilon=8,
            delta=1e-5,
            clip_norm=1,
            insecure_seed=0,
        )
        grad, tx = (
            plan.clipped_grad(loss, microbatch_size=8),
            optax.chain(plan.private_mean(), optax.sgd(0.1)),
        )

        def step(params, state, batch):
            clipped = jax.lax.psum(grad(params, batch), "data") if manual else grad(params, batch)
            updates, state = tx.update(clipped, state)
            return optax.apply_updates(params, updates), state

        step = jax.jit(
            jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P()) if manual else step
        )
        carried = dp_jax.replicate((MODEL, tx.init(MODEL)), mesh) if mesh else (MODEL, tx.init(MODEL))
        for batch in plan.batches(ROWS, sharding=mesh and NamedSharding(mesh, P("data"))):
            carried = jax.block_until_ready(step(*carried, batch))
        return carried[0]["first"]

    alone = train(None)
    assert np.abs(alone - MODEL["first"]).max() > 0.01
    for mesh, manual in ((eight(AxisType.Explicit), False), (eight(AxisType.Auto), True)):
        np.testing.assert_allclose(train(mesh, manual), alone, atol=1e-4)


def test_two_processes_share_one_sample_and_one_noise():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = Path(__file__).with_name("two_processes.py")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, script, address, str(rank)], stdout=subprocess.PIPE, env=environment
        )
        for rank in range(2)
    ]
    try:
        first, second = (
            json.loads(worker.communicate(timeout=300)[0].splitlines()[-1]) for worker in workers
        )
    finally:
        for worker in workers:
            worker.kill()
    assert first == second
    assert first["sum"] == pytest.approx(first["sum on one device"], abs=1e-5)
    assert first["noise"] == pytest.approx(1, abs=0.1)
    assert first["adapted"] > 0
    expected = ["dp_jax.replicate", "dp_jax.replicate", "pass sharding=", "the whole of the data"]
    assert all(itertools.starmap(str.__contains__, zip(first["refusals"], expected, strict=True)))
