"""DP-SGD with one owner for the sampler, the noise and the accountant."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

import jax
import numpy as np
import optax

from _dp_io import checks
from accounting._shared import poisson
from dp_jax._gradients import groups
from dp_jax._gradients.groups import ClipNorm
from dp_jax._mechanism.gaussian import Gaussian
from dp_jax._mechanism.secret_state import reseed
from dp_jax._mechanism.transforms import private_mean
from dp_jax._plan import padded_batch, poisson_sampling, used_once
from dp_jax._plan.padded_batch import Batch
from dp_jax._plan.used_once import PlanState, Progress
from dp_jax._random.host import HostRandom
from dp_jax._sharding import replicas

PyTree = Any


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Plan(Generic[ClipNorm]):
    """One private training run: its batches, its optax transform and its epsilon. Needs the `poisson` extra.

    >>> import jax, numpy as np, optax, dp_jax
    >>> data, params = np.full((1000, 3), 0.5), np.zeros(3)
    >>> plan = dp_jax.Plan(records=1000, batch_size=250, epochs=1, adjacency="add_remove", epsilon=2.0,
    ...                    delta=1e-5, clip_norm=1.0)
    >>> grad = jax.jit(plan.clipped_grad(lambda params, row: ((params - row) ** 2).sum()))
    >>> tx = optax.chain(plan.private_mean(), optax.sgd(0.4))
    >>> state = tx.init(params)
    >>> for batch in plan.batches(data):
    ...     updates, state = tx.update(grad(params, batch), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> plan.steps, round(plan.spent(), 2)
    (4, 2.0)

    All its updates together are (`epsilon`, `delta`)-differentially private. A second run needs a second
    plan, and costs again.

    Attributes:
        records: The declared, public number of rows, or of people. It sets the sampling rate, so it must not
            be counted from the data if that count is a secret, as under "add_remove". A round figure will do.
        batch_size: The expected number of records in a step, and the divisor of its noisy sum.
        epochs: How many times a record is used on average. It may be a fraction.
        adjacency: "add_remove", "zero_out" or "replace_one".
        epsilon: What the whole run may cost.
        delta: The probability allowed beyond the epsilon bound.
        clip_norm: The largest L2 norm of one record's gradient, over all tensors together; or `ClipGroups`.
        insecure_seed: Makes the samples and the noise repeatable, and so gives up the guarantee.
    """

    records: int
    batch_size: int
    epochs: float
    adjacency: str
    epsilon: float
    delta: float
    clip_norm: ClipNorm
    insecure_seed: int | None = None
    _mechanism: Gaussian = dataclasses.field(init=False, repr=False)
    _progress: Progress = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        checks.store(
            self, **{name: checks.integer(name, getattr(self, name)) for name in ("records", "batch_size")}
        )
        positive = ("epochs", "epsilon", "delta")
        checks.store(self, **{name: checks.positive(name, getattr(self, name)) for name in positive})
        checks.store(self, clip_norm=groups.checked(self.clip_norm))
        if self.batch_size > self.records:
            raise ValueError(f"batch_size {self.batch_size} must not exceed records, {self.records}")
        gaussian = functools.partial(Gaussian, clip_norm=self.clip_norm, batch_size=self.batch_size)
        # This checks the settings before the slow search.
        gaussian(noise_multiplier=1.0, insecure_seed=self.insecure_seed)
        noise = poisson.calibrate(
            lambda noise: self._cost(gaussian(noise_multiplier=noise), self.steps),
            self.epsilon,
            start=poisson.first_guess(
                self.epsilon, self.delta, self.sampling_rate, self.steps, self.adjacency
            ),
        )
        random = HostRandom(None if self.insecure_seed is None else self.insecure_seed + 1)
        mechanism = gaussian(noise_multiplier=noise, insecure_seed=self.insecure_seed)
        checks.store(self, _mechanism=mechanism, _progress=Progress(random))

    @property
    def sampling_rate(self) -> float:
        """Each record's chance of being in each batch."""
        return self.batch_size / self.records

    @property
    def steps(self) -> int:
        """How many batches the run has."""
        return max(1, round(self.epochs * self.records / self.batch_size))

    @property
    def noise_multiplier(self) -> float:
        """The noise's deviation on each sum, in clip norms."""
        return self._mechanism.noise_multiplier

    @property
    def steps_drawn(self) -> int:
        """How many batches were handed out, those before a `resume` included."""
        return self._progress.drawn

    def spent(self) -> float:
        """The epsilon, at `delta`, of the batches handed out so far. Infinite if the plan is seeded."""
        if self.insecure_seed is not None:
            return math.inf
        return min(self._cost(self._mechanism, self.steps_drawn), self.epsilon) if self.steps_drawn else 0.0

    def batches(
        self,
        data: PyTree,
        *,
        people: Sequence[Any] | np.ndarray | None = None,
        max_rows: int | None = None,
        sharding: jax.sharding.Sharding | None = None,
    ) -> Iterator[Batch]:
        """The batches that are left, through all the epochs. Raises if none is.

        Batches share one shape. Fewer than one run in a million has a draw too large for it: that batch has
        twice the slots, and loses no record. An empty draw is a batch too, and needs its update.

        Args:
            data: Arrays with a leading axis of rows, in any pytree; or a source with a length that gives
                one row by its index, as tensorflow-datasets' do.
            people: An id for each row. All the rows of one id are then one record, whose loss is their mean.
                Strings that differ only in Unicode form, invisible characters or stray spaces are one id.
            max_rows: With `people`: how many of a person's rows a step reads, chosen at random.
            sharding: Places each batch on devices, as with `NamedSharding(mesh, P("data"))`. With several
                processes, each passes the same `data`, and all take process 0's draw.
        """
        if (people is None) != (max_rows is None):
            raise ValueError("give people and max_rows together")
        rows = poisson_sampling.DataSource(data)
        persons = (
            None
            if people is None or max_rows is None
            else poisson_sampling.People(people, rows.count, max_rows)
        )
        count = (persons or rows).count
        if not self.records / 2 <= count <= self.records * 2:
            raise ValueError(
                f"the plan declares {self.records} records, but the data has {count} "
                f"{'people' if persons else 'rows'}; declare a figure near that"
            )
        if self.steps_drawn >= self.steps:
            raise ValueError(
                f"all {self.steps} steps of this plan were drawn. One loop over batches() covers every "
                "epoch; to train for longer, make a plan with more epochs"
            )
        replicas.require_agreement(sharding, (count, rows.count, self._fingerprint, self.steps_drawn))
        multiple = math.lcm(8, sharding.num_devices if sharding else 1)
        slots = poisson_sampling.usual_slots(max(count, self.records), self.sampling_rate, self.steps)
        return self._draw(rows, persons, -(-slots // multiple) * multiple, sharding)

    def clipped_grad(
        self,
        loss_fn: Callable[..., Any],
        *,
        microbatch_size: int | None = None,
        has_aux: bool = False,
        with_key: bool = False,
        ghost_clipping: bool = True,
    ) -> Callable[[PyTree, Batch], Any]:
        """As `dp_jax.clipped_grad`, but gives `fn(params, batch)` for this plan's batches alone.

        With `with_key`, the loss is called as `loss_fn(params, row, key)`, for dropout or augmentation. Use
        these keys: one of your own for each slot would change with who else was sampled.
        """
        return padded_batch.gradient(
            loss_fn,
            self._mechanism,
            self._fingerprint,
            microbatch_size=microbatch_size,
            has_aux=has_aux,
            with_key=with_key,
            ghost_clipping=ghost_clipping,
        )

    def private_mean(self) -> optax.GradientTransformation:
        """As `dp_jax.private_mean`, but for sums from this plan's `clipped_grad` alone.

        A batch that is repeated, partial or out of order raises, and so does one from before a second `init`.
        Under `jit`, where nothing can raise, its update is NaN and reveals nothing.
        """
        return used_once.checked(private_mean(self._mechanism), self._fingerprint, self._progress)

    def resume(self, state: PyTree) -> PyTree:
        """Counts a restored state's steps as spent, and returns it with new secrets, as `reseed` does.

        Steps taken after it was saved cost nothing only if nothing of them was kept or seen.
        """

        def is_ours(node: Any) -> bool:
            return isinstance(node, PlanState)

        found = [*filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours))]
        if len(found) != 1 or int(found[0].fingerprint) != self._fingerprint:
            raise ValueError(
                "resume needs one state from the private_mean() of a plan with these same settings"
            )
        self._progress.drawn = max(self.steps_drawn, int(found[0].last_draw))
        return jax.tree.map(
            lambda node: node.resumed(self.steps_drawn) if is_ours(node) else node,
            reseed(state),
            is_leaf=is_ours,
        )

    @property
    def _fingerprint(self) -> int:
        """A number that identifies these settings. Saved states hold it, so its formula must never change."""
        sizes: list[float] = [self.records, self.batch_size, self.steps, self.epsilon, self.delta]
        sizes += [group.clip_norm for group in groups.of(self.clip_norm)]
        words = [*(float(size).hex() for size in sizes), self.adjacency, str(self.insecure_seed is None)]
        return zlib.crc32(" ".join(words).encode()) | 1  # odd, so a batch added twice cannot match it

    def _cost(self, mechanism: Gaussian, steps: int) -> float:
        return mechanism.poisson_epsilon(
            delta=self.delta, sampling_rate=self.sampling_rate, steps=steps, adjacency=self.adjacency
        )

    def _draw(
        self,
        rows: poisson_sampling.DataSource,
        persons: poisson_sampling.People | None,
        slots: int,
        sharding: jax.sharding.Sharding | None,
    ) -> Iterator[Batch]:
        progress = self._progress
        while progress.drawn < self.steps:
            jax.effects_barrier()  # a compiled `init` may not have read the count yet
            progress.drawn += 1
            random = replicas.common_random(progress.random, sharding)
            chosen = poisson_sampling.poisson(random, (persons or rows).count, self.sampling_rate)
            chosen = persons.rows_of(chosen, random) if persons else chosen
            batch = padded_batch.lay_out(
                rows, chosen, slots=slots, draw=progress.drawn, plan=self._fingerprint, random=random
            )
            yield replicas.put(batch, sharding) if sharding else batch
