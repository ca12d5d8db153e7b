import dataclasses
import itertools
import math

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import accounting
import dp_jax
from dp_jax._plan import poisson_sampling
from dp_jax._random.host import HostRandom

SETTINGS = {"records": 100, "batch_size": 10, "epochs": 2, "adjacency": "add_remove", "epsilon": 3.0}
ROWS, PARAMS = np.eye(100, dtype=np.float32), jnp.zeros(100)
pytestmark = pytest.mark.usefixtures("_quick_calibration")


@pytest.fixture
def _quick_calibration(monkeypatch, request):
    """The search takes seconds, and only the tests about epsilon depend on it."""
    if "epsilon" not in request.node.name:
        monkeypatch.setattr("accounting._epsilon.poisson.calibrate", lambda *_, **__: 1.0)


def make(**changes):
    return dp_jax.Plan(**SETTINGS | {"delta": 1e-5, "clip_norm": 0.5} | changes)


def members(batch):
    return batch.data[batch.mask].argmax(axis=-1)


def test_the_epsilon_spent_follows_the_batches_drawn_and_ends_at_the_target():
    plan = make()
    query = {"delta": 1e-5, "sampling_rate": 0.1, "adjacency": "add_remove"}
    assert (plan.steps, plan.spent()) == (20, 0)
    batches = plan.batches(ROWS)
    list(itertools.islice(batches, 5))
    assert plan.spent() == pytest.approx(accounting.poisson_epsilon(plan.noise_multiplier, steps=5, **query))
    assert len(list(plan.batches(ROWS))) == 15
    assert list(batches) == []
    assert 2.99 < accounting.poisson_epsilon(plan.noise_multiplier, steps=20, **query) <= plan.spent() <= 3
    with pytest.raises(ValueError, match="more epochs"):
        plan.batches(ROWS)


def test_a_mechanisms_poisson_epsilon_knows_its_seed_correlation_and_tail():
    mechanism = dp_jax.Gaussian(clip_norm=1.0, noise_multiplier=1.0, batch_size=8)
    query = {"delta": 1e-5, "sampling_rate": 0.01, "steps": 1000, "adjacency": "add_remove"}
    assert 1.82473668 <= mechanism.poisson_epsilon(**query) <= 1.83
    assert dataclasses.replace(mechanism, insecure_seed=0).poisson_epsilon(**query) == math.inf
    # One step's tail is 2 Phi(1 / 0.17 - 11.3) = 6e-8, and a thousand use up delta.
    assert dataclasses.replace(mechanism, noise_multiplier=0.17).poisson_epsilon(**query) == math.inf
    with pytest.raises(ValueError, match="correlation=0"):
        dataclasses.replace(mechanism, correlation=0.5).poisson_epsilon(**query)


def test_each_record_is_sampled_independently_at_the_declared_rate():
    plan = make(epochs=300, records=125, insecure_seed=0)
    drawn = np.array([batch.data[batch.mask].sum(axis=0) for batch in plan.batches(ROWS)])
    assert (drawn.max(), plan.sampling_rate, plan.spent()) == (1, 0.08, math.inf)
    z = (drawn.mean(axis=0) - 0.08) / math.sqrt(0.08 * 0.92 / len(drawn))
    assert stats.kstest(z, "norm").pvalue > 0.001
    assert abs(z.mean()) < 0.35
    assert drawn.sum(axis=1).var() == pytest.approx(100 * 0.08 * 0.92, rel=0.08)
    for pairs in (drawn[:, 1:] * drawn[:, :-1], drawn[1:] * drawn[:-1]):
        assert pairs.mean() == pytest.approx(0.08**2, rel=0.08)


def test_large_samples_reach_the_last_record():
    random = HostRandom(0)
    drawn = [poisson_sampling.poisson(random, 20_000, 0.5) for _ in range(200)]
    assert np.mean([np.sum(found >= 19_950) for found in drawn]) == pytest.approx(25, abs=1)


def test_samples_are_secret_and_batches_have_one_shape():
    first, second = (list(make().batches({"x": ROWS, "y": np.arange(100)})) for _ in range(2))
    assert {batch.data["x"].shape for batch in first + second} == {(32, 100)}
    assert 20 * stats.binom.sf(32, 100, 0.1) < 1e-6 < 20 * stats.binom.sf(24, 100, 0.1)
    assert not all(np.array_equal(a.data["y"], b.data["y"]) for a, b in zip(first, second, strict=True))
    assert all((batch.data["x"].argmax(axis=1) == batch.data["y"]).all() for batch in first)
    assert repr(first[0]) == "Batch()"


@pytest.mark.parametrize("size", [0, 7, 95])
def test_an_empty_or_oversized_draw_loses_no_record_and_gets_the_same_noise(monkeypatch, size):
    monkeypatch.setattr(poisson_sampling, "poisson", lambda *_: np.arange(size))
    plan = make(insecure_seed=0)
    batch, tx = next(plan.batches(ROWS)), plan.private_mean()
    clipped = plan.clipped_grad(jnp.vdot, microbatch_size=16)(PARAMS, batch)
    np.testing.assert_allclose(clipped.total, 0.5 * (np.arange(100) < size), atol=1e-5)
    noise = 10 * tx.update(clipped, tx.init(PARAMS))[0] - clipped.total
    assert noise.std() == pytest.approx(0.5 * plan.noise_multiplier, rel=0.2)


def test_a_person_is_sampled_and_clipped_as_one_record():
    people = [f"p{row // 4}" if row < 90 else "many" for row in range(100)]
    rows = ROWS.copy()
    rows[0] = np.nan
    plan, seen = make(records=24, batch_size=12, epochs=15, insecure_seed=0), set()
    grad = jax.jit(plan.clipped_grad(jnp.vdot))
    for batch in plan.batches(rows, people=people, max_rows=4):
        total = np.asarray(grad(PARAMS, batch).total)
        fours, two, many = total[4:88].reshape(-1, 4), total[88:90], total[90:]
        assert not total[:4].any()
        assert np.ptp(fours, axis=1).max() < 1e-6
        assert set(np.linalg.norm(fours, axis=1).round(4)) == {0, 0.5}
        assert round(float(np.linalg.norm(two)), 4) == 0.5 * (88 in members(batch))
        assert np.count_nonzero(many) in (0, 4)
        seen |= set(np.flatnonzero(many))
    assert seen == set(range(10))


def test_a_source_is_read_row_by_row_and_each_row_gets_a_key():
    class Source:
        shape = (100, 2)

        def __len__(self):
            return 100

        def __getitem__(self, row):
            return {"x": ROWS[row], "row": row}

    def loss(params, example, key):
        return params @ example["x"], jax.random.bits(key)

    plan = make()
    batch = next(plan.batches(Source()))
    clipped, bits = plan.clipped_grad(loss, has_aux=True, with_key=True)(PARAMS, batch)
    assert np.flatnonzero(clipped.total).tolist() == sorted(batch.data["row"][batch.mask])
    assert len(set(bits[batch.mask].tolist())) == batch.mask.sum() > 5


def test_parts_of_a_batch_add_up_to_the_same_update():
    plan = make(insecure_seed=0)
    batch, grad, tx = next(plan.batches(ROWS)), plan.clipped_grad(jnp.vdot), plan.private_mean()
    parts = [grad(PARAMS, jax.tree.map(lambda x, i=i: x[i::2], batch)) for i in range(2)]
    state = tx.init(PARAMS)
    whole, added = (tx.update(g, state)[0] for g in (grad(PARAMS, batch), jax.tree.map(jnp.add, *parts)))
    np.testing.assert_array_equal(whole, added)


@pytest.mark.parametrize("slip", ["repeated", "skipped", "doubled", "partial", "two batches", "scheduled"])
def test_a_sum_that_is_not_the_next_whole_batch_reveals_nothing(slip):
    plan = make()
    batches = list(itertools.islice(plan.batches(ROWS), 3))
    grad, tx = plan.clipped_grad(jnp.vdot), plan.private_mean()
    first, second, third = (grad(PARAMS, batch) for batch in batches)
    _, state = tx.update(first, tx.init(PARAMS))
    wrong = {
        "repeated": first,
        "skipped": third,
        "doubled": jax.tree.map(jnp.add, first, first),
        "partial": grad(PARAMS, jax.tree.map(lambda x: x[:20], batches[1])),
        "two batches": jax.tree.map(jnp.add, first, second),
        "scheduled": optax.scale_by_schedule(lambda _: 3.0).update(second, optax.ScaleByScheduleState(0))[0],
    }[slip]
    with pytest.raises(ValueError, match="once and in order"):
        tx.update(wrong, state)
    assert np.isnan(jax.jit(tx.update)(wrong, state)[0]).all()
    assert np.isfinite(jax.jit(tx.update)(second, state)[0]).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_sweep_cannot_replay_the_batches_from_a_new_state(compiled):
    plan = make()
    sums = [plan.clipped_grad(jnp.vdot)(PARAMS, batch) for batch in itertools.islice(plan.batches(ROWS), 2)]
    tx = plan.private_mean()
    init = jax.jit(tx.init) if compiled else tx.init
    jax.eval_shape(tx.init, PARAMS)
    tx.update(sums[1], init(PARAMS))
    again = init(PARAMS)
    with pytest.raises(ValueError, match="once and in order"):
        tx.update(sums[1], again)
    later = plan.clipped_grad(jnp.vdot)(PARAMS, next(plan.batches(ROWS)))
    assert np.isfinite(tx.update(later, again)[0]).all()


def test_batches_of_any_other_origin_raise_even_under_jit():
    plan, other = make(), make(batch_size=50)
    tx, grad = plan.private_mean(), jax.jit(plan.clipped_grad(jnp.vdot))
    for batch in (ROWS[:10], next(other.batches(ROWS))):
        with pytest.raises(ValueError, match="this plan's batches"):
            grad(PARAMS, batch)
    shuffled = dp_jax.clipped_grad(jnp.vdot, dp_jax.ClipOnly(clip_norm=0.5, batch_size=10))(PARAMS, ROWS[:10])
    for grads in (shuffled, ROWS[:10], PARAMS):
        with pytest.raises(ValueError, match="its own Poisson samples"):
            jax.jit(tx.update)(grads, tx.init(PARAMS))


def test_a_run_resumes_from_a_checkpoint_without_secrets():
    def train(plan, state, steps):
        grad = plan.clipped_grad(jnp.vdot)
        for batch in itertools.islice(plan.batches(ROWS), steps):
            _, state = plan.private_mean().update(grad(PARAMS, batch), state)
        return state

    plan = make()
    state = train(plan, plan.private_mean().init(PARAMS), 3)
    saved = flax.serialization.to_bytes(dp_jax.without_secrets(state))
    assert np.asarray(state.noise.secret_noise_key).tobytes() not in saved
    restored = flax.serialization.from_bytes(dp_jax.without_secrets(state), saved)

    with pytest.raises(ValueError, match=r"plan\.resume"):
        train(make(), dp_jax.reseed(restored), 1)
    with pytest.raises(ValueError, match="same settings"):
        make(epochs=3).resume(restored)
    again = make()
    train(again, again.resume(restored), 2)
    assert again.steps_drawn == 5
    train(again, again.resume(restored), 1)  # going back gives no steps back
    assert again.steps_drawn == 6


def test_a_checkpoint_keeps_its_layout_and_fingerprint():
    stored = {
        "noise": {"secret_noise_key": None, "secret_last_noise": None},
        "last_draw": np.uint32(7),
        "started": np.True_,
        "fingerprint": np.uint32(2664871497),
    }
    plan = make(records=np.uint8(100), epochs=np.float32(2))
    template = dp_jax.without_secrets(plan.private_mean().init(PARAMS))
    plan.resume(flax.serialization.from_state_dict(template, stored))
    assert plan.steps_drawn == 7


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"batch_size": 101}, "must not exceed"),
        ({"records": 0}, "records"),
        ({"epochs": 0}, "epochs"),
        ({"adjacency": None}, "adjacency"),
        ({"epsilon": math.inf}, "epsilon"),
        ({"clip_norm": -1}, "clip_norm"),
    ],
)
def test_bad_settings_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        make(**changes)


def test_an_epsilon_that_no_noise_reaches_is_refused():
    with pytest.raises(ValueError, match="raise delta"):
        make(delta=1e-16)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (iter(ROWS), {}, "not Poisson samples"),
        (list(ROWS), {}, "rows or columns"),
        ((ROWS, ROWS[:50]), {}, "one leading axis"),
        (ROWS[:20], {}, "has 20 rows"),
        (ROWS, {"people": np.arange(100) // 5, "max_rows": 2}, "has 20 people"),
        (ROWS, {"people": np.arange(100)}, "together"),
        (ROWS, {"people": np.arange(99), "max_rows": 2}, "each of the 100 rows"),
        (ROWS, {"people": np.array([1, 2, 3, np.nan] * 25, object), "max_rows": 2}, "none missing"),
        (ROWS, {"people": [None, *map(str, range(99))], "max_rows": 2}, "none missing"),
    ],
)
def test_bad_data_is_named(data, options, cause):
    with pytest.raises(ValueError, match=cause):
        make().batches(data, **options)
