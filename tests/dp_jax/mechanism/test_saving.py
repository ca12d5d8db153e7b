"""Saving a state that still holds its secrets is loud, and a proper checkpoint restores as it always has."""

import copy
import dataclasses
import itertools
import pickle
import warnings

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import dp_jax
from tta_jax._core.window import Window

MECHANISM = dp_jax.Gaussian(clip_norm=0.5, noise_multiplier=3.0, batch_size=4, correlation=0.5)
ROWS, PARAMS = np.eye(20, dtype=np.float32), jnp.zeros(20)
pytestmark = pytest.mark.filterwarnings("error:.*holds secrets")


@pytest.fixture(autouse=True)
def _quick_calibration(monkeypatch):
    monkeypatch.setattr("accounting._epsilon.poisson.calibrate", lambda *_, **__: 1.0)


def make_plan():
    return dp_jax.Plan(
        records=20, batch_size=2, epochs=1, adjacency="add_remove", epsilon=3.0, delta=1e-5, clip_norm=0.5
    )


def make_state(kind):
    if kind == "window":
        return Window.like(PARAMS)
    private = make_plan().private_mean() if kind == "plan" else dp_jax.private_mean(MECHANISM)
    return optax.chain(private, optax.trace(0.9)).init(PARAMS)


def save_by_checkpointer(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)


def save_by_manager(folder, tree):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(0, args=ocp.args.StandardSave(tree))


@pytest.mark.parametrize("kind", ["mean", "plan"])
@pytest.mark.parametrize(
    "save", [save_by_checkpointer, save_by_manager, lambda *given: ocp.PyTreeCheckpointer().save(*given)]
)
def test_orbax_refuses_a_key_and_writes_no_array(tmp_path, save, kind):
    with pytest.raises(ValueError, match=r"Save dp_jax\.without_secrets"):
        save(tmp_path / "saved", {"params": PARAMS, "state": jax.device_get(make_state(kind))})
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"_CHECKPOINT_METADATA"}


def test_orbax_warns_of_a_window_and_takes_a_seeded_state(tmp_path):
    with pytest.warns(UserWarning, match="Orbax was given a state that holds secrets"):
        save_by_checkpointer(tmp_path / "window", make_state("window"))
    seeded = dp_jax.private_mean(dataclasses.replace(MECHANISM, insecure_seed=1)).init(PARAMS)
    save_by_checkpointer(tmp_path / "seeded", seeded)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "seeded")
    np.testing.assert_array_equal(restored["secret_noise_key"], seeded.secret_noise_key)


def test_orbax_keeps_the_first_releases_layout_and_restores_into_either_template(tmp_path):
    state = make_state("plan")
    state = (state[0].replace(last_draw=jnp.uint32(7)), state[1])
    save_by_checkpointer(tmp_path / "saved", dp_jax.without_secrets(state))
    stored = ocp.StandardCheckpointer().restore(tmp_path / "saved")[0]
    assert set(stored) == {"noise", "last_draw", "started", "fingerprint"}
    assert stored["noise"] == {"secret_noise_key": None, "secret_last_noise": None}
    for template in (make_state("plan"), dp_jax.without_secrets(make_state("plan"))):
        plan = make_plan()
        plan.resume(ocp.StandardCheckpointer().restore(tmp_path / "saved", template))
        assert plan.steps_drawn == 7


@pytest.mark.parametrize("kind", ["mean", "plan", "window"])
@pytest.mark.parametrize(
    "carry",
    [
        lambda state: flax.serialization.from_bytes(state, flax.serialization.to_bytes(state)),
        lambda state: pickle.loads(pickle.dumps(state)),
    ],
    ids=["flax", "pickle"],
)
def test_flax_and_pickle_warn_of_secrets_alone(carry, kind):
    state = make_state(kind)
    with pytest.warns(UserWarning, match=r"Save dp_jax\.without_secrets"):
        carried = carry(state)
    jax.tree.map(np.testing.assert_array_equal, carried, state)
    clean = dp_jax.without_secrets(state)
    for copied, original in [(carry(clean), clean), (copy.deepcopy(state), state)]:
        jax.tree.map(np.testing.assert_array_equal, copied, original)


def test_nnx_warns_when_it_takes_the_secrets_out_but_not_when_it_trains():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, dp_jax.private_mean(MECHANISM), wrt=nnx.Param)
    before, grads = model.bias[...], jax.tree.map(lambda x: x[None], nnx.state(model))
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    assert (model.bias[...] != before).any()
    with pytest.warns(UserWarning, match=r"nnx\.state was given"):
        nnx.state(optimizer)


def test_a_shallow_copy_is_not_a_save():
    window = make_state("window")
    with warnings.catch_warnings(action="error"):
        assert copy.copy(window).secret_window_sum is window.secret_window_sum


def compiled_step(plan):
    grad, tx = plan.clipped_grad(jnp.vdot), plan.private_mean()
    return jax.jit(lambda state, batch: tx.update(grad(PARAMS, batch), state))


@pytest.mark.parametrize("steps", [1, 4])
def test_reseeding_a_restored_plans_state_names_resume_even_under_jit(steps):
    state = make_state("plan")[0].replace(last_draw=np.uint32(steps), started=np.True_)
    restored, plan = dp_jax.without_secrets(state), make_plan()
    step, batch = compiled_step(plan), next(plan.batches(ROWS))
    with pytest.raises(ValueError, match=r"secrets were removed; call plan\.resume"):
        step(restored, batch)
    with pytest.raises(ValueError, match=rf"taken {steps} steps .* plan\.resume"):
        step(dp_jax.replicate(dp_jax.reseed(restored), jax.make_mesh((1,), ("data",))), batch)
    resumed = plan.resume(dp_jax.reseed(restored))
    assert np.isfinite(step.lower(resumed, batch).compile()(resumed, next(plan.batches(ROWS)))[0]).all()


def test_a_running_plans_state_can_be_reseeded_and_still_fits_its_compiled_step():
    plan = make_plan()
    state, batches = plan.private_mean().init(PARAMS), plan.batches(ROWS)
    first = next(batches)
    step = compiled_step(plan).lower(state, first).compile()
    for batch in itertools.chain([first], itertools.islice(batches, 2)):
        mean, used = step(state, batch)
        state = dp_jax.reseed(dp_jax.without_secrets(used))
        assert np.isfinite(mean).all()
        assert (state.noise.secret_noise_key != used.noise.secret_noise_key).any()
    assert compiled_step(plan).eval_shape(state, first)[0].shape == PARAMS.shape
    assert compiled_step(plan).eval_shape(jax.jit(dp_jax.reseed)(state), first)[0].shape == PARAMS.shape
