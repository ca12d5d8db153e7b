"""Running one adaptation setting along a stream, and storing the outcome so that a benchmark resumes."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
import tta_jax
from _dp_io import checkpoints, files, messages
from dp_jax._gradients import clipping
from tta_jax._commands.method_names import EARLY_LAYERS_ONLY, METHODS
from tta_jax._core import parameters
from tta_jax._core.adapter import Adapter
from tta_jax._methods.method import FullMethod
from tta_jax._methods.non_private_rule import NonPrivateRule, Pass
from tta_jax.models._flax_network import early_norms

from harness.recentring_rule import RecentringRule
from sources.imagenet import Labelled

BATCH = 64
DELTA = 1e-6
# The default with nothing, a declaration, reference images, or approximate gradients.
DEFAULTS = ("default", "balanced", "reference", "approximate")
# The paper's alternatives to per-example clipping, each applied to Tent.
ABLATIONS = ("batch clipping", "loss filter", "norm filter")
# Sound changes to private Tent, at the same epsilon.
ADDITIONS = ("correlated noise", "window of 4", "anchoring", "safe filter")


@dataclasses.dataclass(frozen=True)
class Setting:
    """`method` is "unadapted", one of `DEFAULTS`, "recentring" or a published one, whose `form` is
    "original", "clip-only", "private" or one of `ABLATIONS` or `ADDITIONS`.
    For the norm filter, `clip_norm` is the threshold; for re-centring, `rate` is the logits' spread."""

    method: str
    form: str = "private"
    epsilon: float = math.inf
    clip_norm: float = 0.1
    rate: float = 0.0


class Segment(NamedTuple):
    """One shift's part of a stream. `batches()` yields up to `BATCH` images, with their labels."""

    name: str
    size: int
    batches: Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


def shuffled_segment(
    name: str, data: Labelled, preprocess: Callable[[Any], np.ndarray], seed: int, limit: int | None
) -> Segment:
    order = np.random.default_rng(seed).permutation(data.size)[:limit]

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in messages.progress(range(0, len(order), BATCH), name):
            images, labels = zip(*(data.read(int(i)) for i in order[start : start + BATCH]), strict=True)
            yield np.stack([*map(preprocess, images)]), np.array(labels)

    return Segment(f"{name}/{seed}", len(order), batches)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormFilter(NonPrivateRule):
    threshold: float

    def score(self, *arguments: Any) -> Pass:
        found = super().score(*arguments)
        return found._replace(keep=found.keep & (clipping.squared_norms(found.grads) < self.threshold**2))


class SafeFilter(FullMethod):
    """The entropy filter as a factor of 0 or 1 on one example's loss, which costs no privacy."""

    def score(self, logits: jax.Array, shuffled_logits: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        value, keep = super().score(logits, shuffled_logits)
        return jnp.where(keep, value, 0), keep


@dataclasses.dataclass(eq=False)
class Runner:
    """Runs settings on one model. `folder` must belong to that model and its data alone."""

    apply_fn: Callable[[Any, Any], jax.Array]
    params: Any
    classes: int
    folder: Path
    fisher: Callable[[Setting], Any] = lambda _: None
    microbatch_size: int | None = None
    reference: Callable[[], np.ndarray | None] = lambda: None

    def __post_init__(self) -> None:
        self._compiled = functools.cache(self._compile)

    def run(self, setting: Setting, stream: Sequence[Segment], *, episodic: bool = False) -> list[np.ndarray]:
        """For each segment, whether each online prediction was right. Finished segments are not run again."""
        outcomes, state = [], None
        for index, segment in enumerate(stream):
            if episodic or setting.method == "unadapted":
                history, records, state = [segment], segment.size, None
            else:
                history, records = list(stream[: index + 1]), sum(part.size for part in stream)
            # Only the default reads the stream's length; sharing the others' first segment saves time.
            records *= setting.method in DEFAULTS
            key = repr((setting, records, [(part.name, part.size) for part in history]))
            path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.safetensors"
            if not path.exists():
                correct, saved = self._run_segment(setting, records, segment, state)
                with files.staged(path) as draft:
                    checkpoints.write_tensors(draft, {"correct": correct, "state": saved}, {"run": key})
            stored, _ = checkpoints.read_tensors(path)
            outcomes.append(stored["correct"])
            state = stored["state"]
        return outcomes

    def _run_segment(
        self, setting: Setting, records: int, segment: Segment, saved: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        init, step = self._compiled(dataclasses.replace(setting, rate=0.0), records)
        state, correct = init(self.params), []
        if saved is not None:
            state = dp_jax.reseed(
                flax.serialization.from_bytes(dp_jax.without_secrets(state), saved.tobytes())
            )
        for images, labels in segment.batches():
            padded = np.pad(images, [(0, BATCH - len(images))] + [(0, 0)] * 3)
            state, logits = step(setting.rate, self.params, state, padded, np.arange(BATCH) < len(images))
            correct.append(np.argmax(np.asarray(logits), axis=1)[: len(labels)] == labels)
        return np.concatenate(correct), np.frombuffer(
            flax.serialization.to_bytes(dp_jax.without_secrets(state)), np.uint8
        )

    def _compile(self, setting: Setting, records: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`init` and a `step` that takes the rate as an argument, so that tuning compiles once."""
        if setting.method == "unadapted":
            apply, size = jax.jit(self.apply_fn), 16

            def predict(rate: float, params: Any, state: Any, images: jax.Array, mask: jax.Array) -> Any:
                parts = [apply(params, images[start : start + size]) for start in range(0, BATCH, size)]
                return state, np.concatenate(parts)

            return lambda _: {}, predict
        build = functools.partial(self._adapter, setting, records, self.fisher(setting))
        return build(0.0).init, jax.jit(lambda rate, *arguments: build(rate).step(*arguments))

    def _adapter(self, setting: Setting, records: int, fisher: Any, rate: Any) -> Adapter:
        if setting.method in DEFAULTS:
            return tta_jax.default_adapter(
                self.apply_fn,
                epsilon=setting.epsilon,
                delta=DELTA,
                records=records,
                classes=self.classes,
                balanced=setting.method == "balanced",
                approximate_gradients=setting.method == "approximate",
                reference=self.reference() if setting.method == "reference" else None,
                microbatch_size=self.microbatch_size,
            )
        if setting.method == "recentring":
            noise = dp_jax.Gaussian.calibrate(setting.epsilon, delta=DELTA, clip_norm=1.0, batch_size=BATCH)
            return Adapter(noise, self.apply_fn, RecentringRule(noise, self.classes, rate), 1)
        method = tta_jax.eata(fisher=fisher) if setting.method == "eata" else METHODS[setting.method]()
        optimizer, privacy = optax.sgd(jnp.float32(rate), 0.9), None
        window = 4 if setting.form == "window of 4" else 1
        sum_of: dict[str, Any] = {"clip_norm": setting.clip_norm, "batch_size": window * BATCH}
        if math.isfinite(setting.epsilon):
            correlation = 0.9 * (setting.form == "correlated noise")
            privacy = dp_jax.Gaussian.calibrate(
                setting.epsilon, delta=DELTA, correlation=correlation, **sum_of
            )
        if setting.form == "anchoring":
            source = parameters.select(self.params, None)
            pull = functools.partial(
                jax.tree.map, lambda start, step, now: step - 0.01 * (now + step - start), source
            )
            optimizer = optax.chain(optimizer, optax.stateless(pull))
        elif setting.form == "safe filter":
            method = SafeFilter(loss=method.loss, margin=0.4)
        elif setting.form == "batch clipping":
            optimizer = optax.chain(optax.clip_by_global_norm(setting.clip_norm), optimizer)
        elif setting.form == "loss filter":
            method = dataclasses.replace(FullMethod.of(method), margin=0.4)
        adapter = tta_jax.adapter(
            self.apply_fn,
            method,
            optimizer,
            privacy=dp_jax.ClipOnly(**sum_of) if setting.form == "clip-only" else privacy,
            trainable=early_norms(self.params) if setting.method in EARLY_LAYERS_ONLY else None,
            window=window,
            microbatch_size=self.microbatch_size,
        )
        if setting.form == "norm filter":
            return dataclasses.replace(
                adapter, _rule=NormFilter(**vars(adapter._rule), threshold=setting.clip_norm)
            )
        return adapter


def percent(outcomes: Sequence[np.ndarray], *, second_half: bool = False) -> float:
    """The mean over segments of online accuracy."""
    return 100 * float(np.mean([run[len(run) // 2 * second_half :].mean() for run in outcomes]))
