"""The loop that every method shares: predict, add the batch to a window, update when it is full."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from flax import struct

import dp_jax
from dp_jax._shared import checked_mask, with_automatic_axes
from tta_jax._core import batch_statistics, parameters
from tta_jax._core.parameters import Adapted, Path, PyTree, Shape
from tta_jax._core.per_example_model import ApplyFn, PerExampleModel
from tta_jax._core.window import Window

Privacy = dp_jax.Gaussian | dp_jax.ClipOnly | None


class AdapterState(struct.PyTreeNode):
    """What `Adapter.step` carries from batch to batch. It is a pytree, whose fields and methods are internal.

    It holds secrets, so save only `dp_jax.without_secrets(state)`. `Adapter.merge` gives its model.
    """

    adapted: Adapted  # the current values of the trainable parameters
    optimizer: optax.OptState
    memory: PyTree  # what the rule remembers; in a private rule, it is computed from noisy values alone
    mechanism: optax.OptState  # that of `dp_jax.private_mean`, or None without privacy
    window: Window | None  # None if every batch is an update
    batches: jax.Array  # how many were seen

    def descend(self, optimizer: optax.GradientTransformation, gradient: Adapted) -> "AdapterState":
        """The state after one step of `optimizer`."""
        updates, state = optimizer.update(gradient, self.optimizer, self.adapted)
        return self.replace(adapted=optax.apply_updates(self.adapted, updates), optimizer=state)

    def slot_keys(self, count: int) -> jax.Array:
        """Public randomness for each slot of this batch, which no guarantee relies on."""
        return jax.random.split(jax.random.fold_in(jax.random.key(0), self.batches), count)


class Rule(Protocol):
    """What a batch sums to, and how that sum moves the model.

    `Adapter` adds the noise between `gather` and `update`, so a private rule's `update` never sees raw data.
    """

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, PyTree]:
        """The adapted parameters, optimiser state and memory of an unadapted model."""

    def zeros(self, adapted: Adapted) -> PyTree:
        """What an empty batch sums to."""

    def gather(
        self, model: PerExampleModel, state: AdapterState, inputs: PyTree, mask: jax.Array
    ) -> tuple[PyTree, ...]:
        """The batch's sum, the next memory and the logits."""

    def update(self, model: PerExampleModel, state: AdapterState, mean: PyTree) -> AdapterState:
        """Moves the parameters, given a full window's noisy mean or, without privacy, its sum."""


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Pure functions that adapt a model along a stream. Make one with `adapter` or `default_adapter`.

    Attributes:
        privacy: The mechanism through which data reaches the model, if there is one.
    """

    privacy: Privacy
    _apply_fn: ApplyFn
    _rule: Rule
    _window: int
    _window_in_records: bool = False  # if so, `_window` counts slots, masked or not; otherwise batches
    _reference: Sequence[PyTree] = dataclasses.field(default=(), repr=False)  # batches used without noise
    _inspected_shapes: set[tuple[Shape, ...]] = dataclasses.field(default_factory=set, init=False, repr=False)

    def epsilon(self, *, delta: float) -> float:
        """The guarantee for replacing one record, over every model along the stream; infinite if none.

        It holds if each record enters one step and each state is used once. A stream has fixed positions,
        so adding or removing a record, which shifts every later batch, is not what it covers.
        """
        if not isinstance(self.privacy, dp_jax.Gaussian):
            return math.inf
        return self.privacy.epsilon(delta=delta, adjacency="replace_one")

    def trainable_paths(self, params: PyTree) -> list[Path]:
        """The parameters that adapting changes, as the tuples of strings that `trainable` receives.

        With few classes, the default adapter also changes the head's bias, whatever `trainable` says.
        """
        adapted, _, _ = self._rule.start(params)
        return parameters.paths_of(params, adapted)

    def init(self, params: PyTree) -> AdapterState:
        """A state at the source model, with a new secret key."""
        adapted, optimizer, memory = self._rule.start(params)
        zeros = self._rule.zeros(adapted)
        mechanism = None
        if isinstance(self.privacy, dp_jax.Gaussian):
            mechanism = dp_jax.private_mean(self.privacy).init(zeros)
        window = Window.like(zeros) if self._window > 1 else None
        return AdapterState(adapted, optimizer, memory, mechanism, window, jnp.zeros((), jnp.int32))

    def reset(self, params: PyTree, state: AdapterState) -> AdapterState:
        """Goes back to the source model and drops an unfinished window. The noise is not rewound."""
        adapted, optimizer, memory = self._rule.start(params)
        window = state.window.renewed() if state.window else None
        return state.replace(adapted=adapted, optimizer=optimizer, memory=memory, window=window)

    def merge(self, params: PyTree, state: AdapterState) -> PyTree:
        """The adapted model's parameters. They hold no secret, and are what the guarantee covers."""
        return parameters.merge(params, state.adapted)

    def step(
        self, params: PyTree, state: AdapterState, inputs: PyTree, mask: jax.Array | None = None
    ) -> tuple[AdapterState, jax.Array]:
        """Returns the next state and the batch's logits [B, K], which come from before the update.

        `params` is always the source model. `mask` is bool[B]; an example that is masked, or whose
        gradient is not finite, keeps its slot and contributes nothing. An example's logits reveal that
        example: they are not covered by the guarantee.
        """
        return with_automatic_axes(self._step, (inputs, mask))(params, state, inputs, mask)

    def _step(
        self, params: PyTree, state: AdapterState, inputs: PyTree, mask: jax.Array | None
    ) -> tuple[AdapterState, jax.Array]:
        model = PerExampleModel(self._apply_fn, params)
        mask = checked_mask(inputs, mask)
        self._inspect_once(model, inputs)
        total, memory, logits = self._rule.gather(model, state, inputs, mask)
        return self._absorb(model, state.replace(memory=memory), total, mask.size), logits

    def _inspect_once(self, model: PerExampleModel, inputs: PyTree) -> None:
        """Outside `jit` this runs at every step, so it remembers the kinds of example that it has seen."""
        shapes = tuple(jnp.shape(x)[1:] for x in jax.tree.leaves(inputs))
        if shapes not in self._inspected_shapes:
            batch_statistics.warn_if_used(model, inputs)
            self._inspected_shapes.add(shapes)

    def _absorb(self, model: PerExampleModel, state: AdapterState, total: PyTree, slots: int) -> AdapterState:
        """Adds the sum of a batch of `slots` to the window, and updates if that fills it."""
        total = optax.tree.cast_like(total, self._rule.zeros(state.adapted))
        state = state.replace(batches=state.batches + 1)
        if state.window is None:
            return self._update(model, state, total)
        window = state.window.including(total, slots if self._window_in_records else 1)
        state = state.replace(window=window)
        return jax.lax.cond(
            window.filled >= self._window,
            lambda: self._update(model, state, window.secret_window_sum).replace(window=window.renewed()),
            lambda: state,
        )

    def _finish(self, params: PyTree, state: AdapterState) -> AdapterState:
        """Updates from a window that is not full, with the noise of a full one. It must not be empty."""
        assert state.window is not None
        updated = self._update(PerExampleModel(self._apply_fn, params), state, state.window.secret_window_sum)
        return updated.replace(window=state.window.renewed())

    def _update(self, model: PerExampleModel, state: AdapterState, total: PyTree) -> AdapterState:
        if not isinstance(self.privacy, dp_jax.Gaussian):
            return self._rule.update(model, state, total)
        clipped = dp_jax.ClippedSum(total, self.privacy.clip_norm)
        mean, mechanism = dp_jax.private_mean(self.privacy).update(clipped, state.mechanism)
        return self._rule.update(model, state.replace(mechanism=mechanism), mean)
