"""Lower bounds on a step function's epsilon, from many runs on two streams that differ in one record."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from _dp_io import checks
from accounting._shared import gaussian_sums
from dp_jax._audit import canaries, distinguisher
from dp_jax._audit.canaries import Neighbours, Stream
from dp_jax._audit.distinguisher import Distinguisher
from dp_jax._gradients import groups
from dp_jax._gradients.groups import ClipGroups
from dp_jax._random.host import HostRandom

PyTree = Any
Init = Callable[..., PyTree]
Step = Callable[[PyTree, PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]

_LEAST_TRIALS = 400
_PILOT_SHARE = 0.2
_MOST_LANES = 5000
_VALUES_AT_ONCE, _VALUES_KEPT = 2**21, 2**24
_NOT_FINITE = 1e30


class Audit(NamedTuple):
    """An empirical result. Above a claimed epsilon it disproves the claim; below, it proves nothing.

    Attributes:
        epsilon: With this confidence, the true epsilon at this delta is at least this.
        canary: Which pair of streams was easiest to tell apart, and so was scored.
    """

    epsilon: float
    delta: float
    confidence: float
    canary: str


def audit(
    build: Callable[[Callable[[PyTree, PyTree], jax.Array]], tuple[Init, Step]],
    *,
    clip_norm: float | ClipGroups,
    batch_size: int,
    delta: float,
    adjacency: str = "replace_one",
    uses: int = 1,
    trials: int = 1_000_000,
    confidence: float = 0.999,
    with_key: bool = False,
) -> Audit:
    """Attacks your training step with the worst gradients, and returns a lower bound on its epsilon.

    Trials run side by side under `jax.vmap`. A fifth of them choose the canary and train the attacker, who
    sees the parameters after every step; the bound comes from the rest. The audit is about noise and
    clipping, so it gives no credit for sampling.

    Args:
        build: `build(loss_fn)` returns your `(init, step)` for the audit's own `loss_fn(params, example)`,
            where `init(params) -> state` and `step(params, state, batch, mask) -> (params, state)`.
        clip_norm: The clip norm that you claim. It sets the canaries' size. With `ClipGroups`, the
            audit's parameters are nested dictionaries that fit its labels.
        batch_size: The rows in a batch; at least 2.
        delta: The delta of your claim.
        adjacency: That of your claim. Under "replace_one", a masked row counts as a possible replacement.
        uses: In how many steps the record appears.
        trials: Runs in all. A million can show a little over half of a true epsilon of 1.
        confidence: The chance that the bound is right.
        with_key: Calls `init(params, key)` with a new key for each trial, for noise that does not come from
            `dp_jax`. Without it, a fixed key counts as known to the attacker.
    """
    model = canaries.Model(groups.checked(clip_norm))
    pairs = canaries.gradients(
        model,
        rows=checks.integer("batch_size", batch_size, least=2),
        uses=checks.integer("uses", uses),
        replace=gaussian_sums.sensitivity(adjacency, 1, False) == 2,
    )
    return _attack(*build(model.loss), model.params(), pairs, delta, trials, confidence, with_key)


def audit_record(
    init: Init,
    step: Step,
    params: PyTree,
    batches: PyTree,
    canary: PyTree,
    *,
    delta: float,
    trials: int = 100_000,
    confidence: float = 0.999,
    with_key: bool = False,
) -> Audit:
    """As `audit`, on a model and data of your own: can `canary` be told from the record that it replaces?

    `batches` is [steps, rows, ...], and `canary` takes the place of their first row. The attacker sees what
    `step` returns as parameters. The bound is for "replace_one", and is best for a canary whose gradient
    opposes that row's.
    """
    return _attack(init, step, params, canaries.planted(batches, canary), delta, trials, confidence, with_key)


def _attack(
    init: Init,
    step: Step,
    params: PyTree,
    pairs: Mapping[str, Neighbours],
    delta: float,
    trials: int,
    confidence: float,
    with_key: bool,
) -> Audit:
    delta, confidence = checks.probability("delta", delta), checks.probability("confidence", confidence)
    trials = checks.integer("trials", trials, least=_LEAST_TRIALS)
    values = ravel_pytree(params)[0].size * len(next(iter(pairs.values()))[0].masks)
    pilot = max(4, min(int(_PILOT_SHARE * trials) // (2 * len(pairs)), _VALUES_KEPT // values))
    scored = trials - 2 * pilot * len(pairs)
    lanes = max(1, min(pilot, _MOST_LANES, _VALUES_AT_ONCE // values))

    def start(words: jax.Array) -> tuple[PyTree, PyTree]:
        if with_key:
            return params, init(params, jax.random.wrap_key_data(words, impl="threefry2x32"))
        return params, init(params)

    def advance(carried: tuple[PyTree, PyTree], batch: PyTree, mask: jax.Array) -> tuple[Any, jax.Array]:
        moved, state = step(*carried, batch, mask)
        return (moved, state), ravel_pytree(moved)[0]

    # The step is compiled alone, as users compile it. Inside `scan`, XLA would hide some of its faults.
    start_all, advance_all = jax.jit(jax.vmap(start)), jax.jit(jax.vmap(advance, (0, None, None)))
    random = HostRandom()

    def runs(stream: Stream, count: int) -> Iterator[np.ndarray]:
        """The parameters after every step, as [trials, steps, values], for `count` trials in all."""
        parts = [jax.tree.map(operator.itemgetter(index), stream) for index in range(len(stream.masks))]
        for done in range(0, count, lanes):
            carried, seen = start_all(random.words((lanes, 2))), []
            for part in parts:
                carried, flat = advance_all(carried, *part)
                seen.append(flat)
            found = np.stack(seen, axis=1, dtype=np.float64)[: count - done]
            yield np.nan_to_num(found, nan=_NOT_FINITE, posinf=_NOT_FINITE, neginf=-_NOT_FINITE)

    tests = {
        name: Distinguisher.fit(*(np.concatenate([*runs(stream, pilot)]) for stream in pair))
        for name, pair in pairs.items()
    }
    name = max(tests, key=lambda name: tests[name].separation)
    test, heads = tests[name], int(np.random.default_rng().binomial(scored, 0.5))
    first, second = (
        sum(map(test.alarms, runs(stream, count)), start=np.zeros(test.thresholds.shape, int))
        for stream, count in zip(pairs[name], (heads, scored - heads), strict=True)
    )
    epsilon = distinguisher.lower_bound(first, second, scored, delta=delta, confidence=confidence)
    return Audit(epsilon, delta, confidence, name)
