"""One of the two workers of test_devices.py. It prints what it saw as JSON, with unseeded noise."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src import distributed, xla_bridge
from jax._src.lib import xla_client
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dp_jax
import tta_jax


def join(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # JAX has no public setting for the address that its CPU collectives listen on.
    collectives = xla_client._xla.make_gloo_tcp_collectives(
        distributed.global_state.client, hostname="127.0.0.1"
    )
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives))
    jax.config.update("jax_platforms", "cpu")


def refusal(call):
    with pytest.raises(ValueError, match=r".") as raised:
        call()
    return str(raised.value)


def main(address, rank):
    join(address, rank)
    mesh = jax.make_mesh((4,), ("data",))
    by_row = NamedSharding(mesh, P("data"))
    rows, start = (
        np.random.default_rng(0).normal(size=(64, 4000)).astype(np.float32),
        np.zeros(4000, np.float32),
    )
    plan = dp_jax.Plan(
        records=64, batch_size=32, epochs=2, adjacency="add_remove", epsilon=8, delta=1e-5, clip_norm=1
    )
    grad, tx = plan.clipped_grad(jnp.vdot, microbatch_size=8), plan.private_mean()

    @jax.jit
    def step(params, state, batch):
        return (clipped := grad(params, batch)).total, *tx.update(clipped, state)

    params, state = dp_jax.replicate((start, tx.init(start)), mesh)
    batch = next(plan.batches(rows, sharding=by_row))
    total, mean, state = step(params, state, batch)
    data, mask = multihost_utils.process_allgather((batch.data, batch.mask), tiled=True)
    assert len({row.tobytes() for row in data[mask]}) == mask.sum() > 0
    assert {row.tobytes() for row in data[mask]} <= {row.tobytes() for row in rows}
    expected = np.sum(data[mask] / np.linalg.norm(data[mask], axis=1, keepdims=True), axis=0)

    mechanism = dp_jax.Gaussian(clip_norm=1, noise_multiplier=1, batch_size=8)
    adapter = tta_jax.adapter(
        lambda params, x: x * params["norm"]["scale"], tta_jax.tent(), optax.sgd(0.1), privacy=mechanism
    )
    source = {"norm": {"scale": np.ones(3, np.float32)}}
    model, adapting = dp_jax.replicate((source, adapter.init(source)), mesh)
    adapting, _ = jax.jit(adapter.step)(model, adapting, jax.device_put(rows[:8, :3], by_row))
    adapted = np.asarray(adapter.merge(model, adapting)["norm"]["scale"])

    found = {
        "sum": np.asarray(total)[:50].tolist(),
        "sum on one device": expected[:50].tolist(),
        "update": np.asarray(mean)[:50].tolist(),
        "noise": float(np.std(32 * np.asarray(mean) - expected)) / plan.noise_multiplier,
        "adapted": float(np.abs(adapted - 1).sum()),
        "refusals": [
            refusal(lambda: step(params, tx.init(start), batch)),
            refusal(lambda: step(params, dp_jax.reseed(state), batch)),
            refusal(lambda: plan.batches(rows)),
            refusal(lambda: plan.batches(rows[: 64 - rank], sharding=by_row)),
        ],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
