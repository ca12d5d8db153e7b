"""The options of `train`, which documents them, grouped by concern.

Each group checks its own options, and `TrainingOptions` checks that the groups go together. So a mistake is
refused before any table or checkpoint is read.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from _dp_io import checks
from nvdp_jax._columns import bare_data, label_columns
from nvdp_jax._columns.declared_tasks import declared_task
from nvdp_jax._columns.input_columns import Named
from nvdp_jax._columns.label_columns import Column
from nvdp_jax._privacy import mechanisms
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._tasks import Task, class_counts

_TRAIN_DELTA = 1e-6
_USUAL = "cap"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What to read from the table."""

    text_columns: Sequence[str] | None
    audio_column: str | None
    vector_column: str | None
    label_column: str | Sequence[str] | None
    labels: bare_data.Labels
    quoting: str | None
    max_tokens: int | None
    task: str | None
    task_agnostic: bool

    def __post_init__(self) -> None:
        if self.task_agnostic:
            _refuse("--task-agnostic", label_column=self.label_columns, task=self.task, labels=self.labels)

    @property
    def inputs(self) -> Named:
        return Named(self.text_columns, self.audio_column, self.vector_column)

    @property
    def label_columns(self) -> Column | None:
        """Those that the user named, or those that `labels` go by."""
        named = label_columns.named(self.label_column)
        return named if self.labels is None else bare_data.label_column(self.labels, named)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MechanismOptions:
    """The noise and the shape of a released row."""

    mechanism: str | None
    release_epsilon: float | None
    delta: float
    dim: int | None
    slots: int | None
    no_privacy: bool

    def __post_init__(self) -> None:
        names = (*mechanisms.NAMES, *paper_networks.NAMES)
        if self.mechanism not in (None, *names):
            raise ValueError(f"mechanism must be one of {', '.join(names)}; got {self.mechanism!r}")
        if not self.certified:
            _refuse(self.flag, release_epsilon=self.release_epsilon, dim=self.dim, slots=self.slots)
            checks.probability("delta", self.delta)
            return
        if bool(self.no_privacy) == (self.release_epsilon is not None):
            raise ValueError("give either --release-epsilon or, for a model with no guarantee, --no-privacy")
        if self.release_epsilon is not None:
            checks.positive("the release epsilon", self.release_epsilon)
        if self.mechanism != mechanisms.RESPONSE:
            self.calibrate(None)  # refuses what no task could use

    @property
    def certified(self) -> bool:
        return self.mechanism not in paper_networks.NAMES

    @property
    def left_to_us(self) -> bool:
        """Whether the user asked for no mechanism and no size of vector."""
        return self.mechanism is None and self.dim is None and self.slots is None

    @property
    def flag(self) -> str:
        """How an error names this mechanism."""
        flag = f"--mechanism {self.mechanism or _USUAL}"
        return flag if self.certified else f"{flag}, which has no certificate"

    def calibrate(self, task: Task | None, *, width: int = 1) -> Mechanism:
        """The certified mechanism for a task or, without one, for states of this width.

        Where the choice is left to us and the labels are classes, it is randomised response.
        """
        name, epsilon, classes = self.mechanism or _USUAL, self.release_epsilon, class_counts(task)
        if name == mechanisms.RESPONSE and not classes:
            raise ValueError(
                "--mechanism response releases a predicted class, so every label must be a class"
            )
        if classes and epsilon is not None and (self.left_to_us or name == mechanisms.RESPONSE):
            return Mechanism.response(epsilon, classes, slots=self.slots, dim=self.dim)
        return Mechanism.calibrate(
            _USUAL if name == mechanisms.RESPONSE else name,  # there is no noise, so no difference
            epsilon,
            delta=self.delta,
            slots=self.slots,
            dim=self.dim,
            outputs=task.outputs if task else width,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegularisationOptions:
    """A published model's clipping rules and KL weight, which are checked against its mechanism."""

    mean_norm: float | None
    alpha_max: float | None
    alpha_min: float | None
    skip_rules: Sequence[str] | None
    no_clipping: bool
    kl_weight: float | None

    def published(self, noise: MechanismOptions) -> PublishedOptions | None:
        """The published model's settings; None for a certified mechanism, which takes none of these."""
        options = vars(self).copy()
        if noise.certified:
            _refuse(noise.flag, skip_rule=options.pop("skip_rules") or None, **options)
            return None
        assert noise.mechanism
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
        """Gives each group the keywords of `train` that are named as its fields. A missing one is None."""

        def group(kind: Any) -> Any:
            return kind(**{field.name: keywords.get(field.name) for field in dataclasses.fields(kind)})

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
            if noise.mechanism == mechanisms.RESPONSE:
                raise ValueError("--mechanism response needs classes, so it does not go with --task-agnostic")
        checks.store(self, published=self.regularisation.published(noise), declared_task=None)
        if dp_sgd.train_epsilon is not None:
            _refuse("--train-epsilon", fine_tune=fine_tune, no_privacy=noise.no_privacy)
            if not data.task_agnostic:
                checks.store(self, declared_task=self._declared())

    def _declared(self) -> Task:
        classes, score_range = self.dp_sgd.classes, self.dp_sgd.score_range
        several = isinstance(self.data.label_columns, tuple)
        if (classes is None) == (score_range is None) and not (several and classes is not None):
            raise ValueError(
                "--train-epsilon cannot take the labels from the rows that it protects: give --class for "
                "each class, or --score-range LOW HIGH, or --task-agnostic"
            )
        return declared_task(classes, score_range, self.data.task, self.data.label_columns)

    def require_suited(self, *, has_encoder: bool) -> None:
        """Refuses the options that need an encoder if there is none, and vectors if there is one."""
        data = self.data
        if has_encoder:
            _refuse("--encoder", vector_column=data.vector_column)
        elif data.text_columns or data.audio_column or self.published:
            raise ValueError("texts, clips and the published models need --encoder")
        else:
            _refuse(
                "vectors, which have no --encoder",
                fine_tune=self.optimiser.fine_tune,
                max_tokens=data.max_tokens,
            )

    @property
    def frozen(self) -> bool:
        """Whether the encoder stays as it is. By default it does, except in a published model."""
        return self.optimiser.freeze if self.published else not self.optimiser.fine_tune


def _refuse(context: str, **options: object) -> None:
    """Raises if any of `options` was given, naming it by its flag."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.strip('_').replace('_', '-')} does not go with {context}")
