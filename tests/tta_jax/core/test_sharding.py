import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import dp_jax
import tta_jax
from _dp_nn.local_devices import LocalDevices
from tta_jax._cli import main

NOISE = dp_jax.Gaussian(clip_norm=0.5, noise_multiplier=1.0, batch_size=32, insecure_seed=0)


def build(name, apply):
    if name in ("few classes", "many classes"):
        classes, records = (4, 4000) if name == "few classes" else (4, 64)
        return tta_jax.default_adapter(
            apply, epsilon=8, delta=1e-6, records=records, classes=classes, insecure_seed=0
        )
    method = {
        "tent": tta_jax.tent(),
        "sar": tta_jax.sar(),
        "deyo": tta_jax.deyo(grid=2),
        "eata": tta_jax.eata(),
    }
    privacy = None if name == "eata" else NOISE
    window = 2 if name == "tent" else 1
    return tta_jax.adapter(
        apply, method[name], optax.sgd(0.1), privacy=privacy, window=window, microbatch_size=16
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [("tent", AxisType.Auto), *((name, AxisType.Explicit) for name in ("deyo", "eata", "few classes"))],
)
def test_eight_devices_adapt_as_one_does_and_stay_equal(tiny, name, kind):
    adapter, mesh = build(name, tiny.apply), jax.make_mesh((8,), ("data",), axis_types=(kind,))
    step, alone = jax.jit(adapter.step), adapter.init(tiny.params)
    params, shared = dp_jax.replicate((tiny.params, adapter.init(tiny.params)), mesh)
    for batch in tiny.images(4, 32):
        alone, expected = step(tiny.params, alone, batch)
        shared, logits = step(params, shared, jax.device_put(batch, NamedSharding(mesh, P("data"))))
        np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert optax.tree.norm(optax.tree.sub(adapter.merge(tiny.params, alone), tiny.params)) > 0
    for one, many in zip(jax.tree.leaves(alone.adapted), jax.tree.leaves(shared.adapted), strict=True):
        np.testing.assert_allclose(many, one, atol=1e-4)
        assert all(np.array_equal(shard.data, many) for shard in many.addressable_shards)


@pytest.mark.parametrize("name", ["tent", "sar", "deyo", "eata", "few classes", "many classes"])
def test_the_step_lowers_for_gpus_and_tpus(tiny, name):
    adapter = build(name, tiny.apply)
    state, structure = jax.tree.flatten(adapter.init(tiny.params))

    def step(params, state, batch):
        return jax.tree.leaves(adapter.step(params, structure.unflatten(state), batch))

    batch = jax.device_put(tiny.images(32), NamedSharding(jax.make_mesh((8,), ("data",)), P("data")))
    exported = jax.export.export(jax.jit(step), platforms=("cuda", "tpu"))(tiny.params, state, batch)
    assert (exported.platforms, exported.nr_devices) == (("cuda", "tpu"), 8)


def test_the_commands_use_every_device(
    run_command, on_every_device, shallow_vit, photos, tmp_path, monkeypatch
):
    used, split = [], LocalDevices.split
    monkeypatch.setattr(
        LocalDevices, "split", lambda self, tree: used.append(self.count) or split(self, tree)
    )

    def run(name):
        options = ["--model", shallow_vit, "--epsilon", 8, "--insecure-seed", 0, "--out", tmp_path / name]
        assert run_command(main, "adapt", photos, *options).status == 0
        score = run_command(main, "evaluate", photos, "--model", tmp_path / name, "--json").json["score"]
        return score, load_file(tmp_path / name / "model.safetensors")

    alone = run("one")
    with on_every_device():
        used.clear()
        shared = run("eight")
        assert [LocalDevices(rows).count for rows in (64, 12, 11)] == [8, 6, 1]
    assert used == [8, 8]
    jax.tree.map(lambda one, many: np.testing.assert_allclose(many, one, atol=1e-4), alone, shared)
