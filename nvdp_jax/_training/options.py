"""The options of `train`, which documents them, grouped by concern.

Each group checks its own options, and `TrainingOptions` checks that the groups go together. So a mistake is
refused before any table or checkpoint is read.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from _dp_io import checks
from _dp_io.tables import reading
from nvdp_jax._privacy import mechanisms
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._tasks import Classes, Scores, Task

_TRAIN_DELTA = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What to read from the table."""

    text_columns: Sequence[str] | None
    audio_column: str | None
    label_column: str | None
    quoting: str | None
    max_tokens: int | None
    task: str | None
    task_agnostic: bool

    def __post_init__(self) -> None:
        if self.task_agnostic:
            _refuse("--task-agnostic", label_column=self.label_column, task=self.task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MechanismOptions:
    """The noise and the shape of a released row."""

    mechanism: str
    release_epsilon: float | None
    delta: float
    dim: int | None
    slots: int | None
    no_privacy: bool

    def __post_init__(self) -> None:
        if self.mechanism not in (names := (*mechanisms.NAMES, *paper_networks.NAMES)):
            raise ValueError(f"mechanism must be one of {', '.join(names)}; got {self.mechanism!r}")
        if not self.certified:
            _refuse(self.flag, release_epsilon=self.release_epsilon, dim=self.dim, slots=self.slots)
            checks.probability("delta", self.delta)
            return
        if bool(self.no_privacy) == (self.release_epsilon is not None):
            raise ValueError("give either --release-epsilon or, for a model with no guarantee, --no-privacy")
        if self.release_epsilon is not None:
            checks.positive("the release epsilon", self.release_epsilon)
        self.calibrate(outputs=1)  # refuses what no task could use

    @property
    def certified(self) -> bool:
        return self.mechanism in mechanisms.NAMES

    @property
    def flag(self) -> str:
        """How an error names this mechanism."""
        flag = f"--mechanism {self.mechanism}"
        return flag if self.certified else f"{flag}, which has no certificate"

    def calibrate(self, *, outputs: int) -> Mechanism:
        """A certified mechanism for a head with this many outputs."""
        return Mechanism.calibrate(
            self.mechanism,
            self.release_epsilon,
            delta=self.delta,
            slots=self.slots,
            dim=self.dim,
            outputs=outputs,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegularisationOptions:
    """A published model's clipping rules and KL weight, which are checked against its mechanism."""

    mean_norm: float | None
    alpha_max: float | None
    alpha_min: float | None
    skip_rules: Sequence[str]
    no_clipping: bool
    kl_weight: float | None

    def published(self, noise: MechanismOptions) -> PublishedOptions | None:
        """The published model's settings; None for a certified mechanism, which takes none of these."""
        options = vars(self).copy()
        if noise.certified:
            _refuse(noise.flag, skip_rule=options.pop("skip_rules") or None, **options)
            return None
        return PublishedOptions.from_options(noise.mechanism, no_privacy=noise.no_privacy, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimiserOptions:
    """Which weights are trained, how fast and for how long."""

    fine_tune: bool
    freeze: bool
    epochs: int | None
    learning_rate: float | None
    insecure_seed: int | None

    def __post_init__(self) -> None:
        if self.freeze:
            _refuse("--freeze", fine_tune=self.fine_tune)
        if self.epochs is not None:
            checks.store(self, epochs=checks.integer("epochs", self.epochs))
        if self.learning_rate is not None:
            checks.store(self, learning_rate=checks.positive("the learning rate", self.learning_rate))
        checks.seed("insecure_seed", self.insecure_seed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DpSgdOptions:
    """The protection of the training rows. There is none without `train_epsilon`."""

    train_epsilon: float | None
    train_delta: float | None
    classes: Sequence[str] | None
    score_range: Sequence[float] | None

    def __post_init__(self) -> None:
        if self.train_epsilon is None:
            context = "training that has no --train-epsilon"
            _refuse(context, train_delta=self.train_delta, class_=self.classes, score_range=self.score_range)
        else:
            checks.positive("the training epsilon", self.train_epsilon)
            checks.probability("the training delta", self.delta)

    @property
    def delta(self) -> float:
        return _TRAIN_DELTA if self.train_delta is None else self.train_delta


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    data: DataOptions
    noise: MechanismOptions
    regularisation: RegularisationOptions
    optimiser: OptimiserOptions
    dp_sgd: DpSgdOptions
    published: PublishedOptions | None = dataclasses.field(init=False)  # None for a certified model
    declared_task: Task | None = dataclasses.field(init=False)  # for DP-SGD with labels

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "TrainingOptions":
        """Gives each group the keywords of `train` that are named as its fields."""

        def group(kind: Any) -> Any:
            return kind(**{field.name: keywords[field.name] for field in dataclasses.fields(kind)})

        return cls(
            noise=group(MechanismOptions),
            data=group(DataOptions),
            regularisation=group(RegularisationOptions),
            optimiser=group(OptimiserOptions),
            dp_sgd=group(DpSgdOptions),
        )

    def __post_init__(self) -> None:
        data, noise, dp_sgd, fine_tune = self.data, self.noise, self.dp_sgd, self.optimiser.fine_tune
        if not noise.certified:
            _refuse(noise.flag, task_agnostic=data.task_agnostic, train_epsilon=dp_sgd.train_epsilon)
        elif not fine_tune:
            _refuse("a frozen encoder", learning_rate=self.optimiser.learning_rate)
        if data.task_agnostic:
            _refuse(
                "--task-agnostic", fine_tune=fine_tune, class_=dp_sgd.classes, score_range=dp_sgd.score_range
            )
        checks.store(self, published=self.regularisation.published(noise), declared_task=None)
        if dp_sgd.train_epsilon is not None:
            _refuse("--train-epsilon", fine_tune=fine_tune, no_privacy=noise.no_privacy)
            if not data.task_agnostic:
                checks.store(self, declared_task=declared_task(dp_sgd.classes, dp_sgd.score_range, data.task))

    @property
    def frozen(self) -> bool:
        """Whether the encoder stays as it is. By default it does, except in a published model."""
        return self.optimiser.freeze if self.published else not self.optimiser.fine_tune


def declared_task(
    classes: Sequence[str] | None, score_range: Sequence[float] | None, name: str | None
) -> Task:
    """The task that the user declared. A task read from the rows could reveal that one of them is there."""
    if (classes is None) == (score_range is None):
        raise ValueError(
            "--train-epsilon cannot take the labels from the rows that it protects: give --class for each "
            "class, or --score-range LOW HIGH, or --task-agnostic"
        )
    declared: Task
    if classes is not None:
        labels = {reading.spelled(str(label)) for label in classes}
        if isinstance(classes, str) or len(labels) < 2 or "" in labels:
            raise ValueError(f"give --class once for each of two or more classes, got {classes!r}")
        declared, flag = Classes(tuple(sorted(labels))), "--class"
    elif score_range is not None:
        ends = [checks.number("--score-range", end) for end in score_range]
        usable = all(Scores.parse(repr(end)) is not None for end in ends)
        if len(ends) != 2 or not usable or ends[0] >= ends[1]:
            raise ValueError(f"--score-range needs a lower and then a higher score, got {ends}")
        low, high = ends
        # The mean and deviation are those of scores that are uniform over the range.
        declared, flag = Scores(low, high, (low + high) / 2, (high - low) / 12**0.5), "--score-range"
    if name not in (None, declared.name):
        raise ValueError(f"--task {name} does not go with {flag}")
    return declared


def _refuse(context: str, **options: object) -> None:
    """Raises if any of `options` was given, naming it by its flag."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.strip('_').replace('_', '-')} does not go with {context}")
