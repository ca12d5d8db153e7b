"""How a folder is to be adapted: checked before any slow work, then turned into an adapter."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import optax

import dp_jax
from _dp_io import checks, messages
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import Price
from tta_jax._commands.method_names import EARLY_LAYERS_ONLY, METHODS
from tta_jax._core.adapter import Adapter, Privacy
from tta_jax._default import factory, step_size
from tta_jax._images import batching, discovery
from tta_jax._methods.factory import adapter
from tta_jax._methods.fisher import fisher_information
from tta_jax.models import _precision
from tta_jax.models._classifier import Classifier, early_norms

MAX_BATCH_SIZE = 4096
_MIN_RECORDS_PER_STEP = 64

_NOT_COVERED = {
    "image": (
        "copies of an image, and several images of one person: each file is a separate record",
        "the number of images",
    ),
    "person": (
        "a person who has two folders, and copies of their images in another person's folder",
        "the number of people",
    ),
}
_NEVER_COVERED = (
    "other runs on the same images, whose costs add to this one",
    "whatever the first source model had already learned",
    "predictions, scores, reports and warnings",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptOptions:
    """The options of `dp-tta adapt`, under the same names. Either `epsilon` or `no_privacy` is required."""

    epsilon: float | None = None
    delta: float = 1e-6
    no_privacy: bool = False
    insecure_seed: int | None = None
    method: str = "default"
    balanced: bool = False
    batch_size: int = 64
    window: int | None = None
    learning_rate: float | None = None
    clip_norm: float | None = None
    fisher_images: str | Path | None = None
    precision: str = "auto"
    group_by: str | None = None

    def __post_init__(self) -> None:
        if self.no_privacy == (self.epsilon is not None):
            raise ValueError("give either --epsilon or, for a run without a guarantee, --no-privacy")
        if self.method not in ("default", *METHODS):
            raise ValueError(f"unknown method '{self.method}'; choose from default, {', '.join(METHODS)}")
        if self.method == "default" and {self.window, self.learning_rate, self.clip_norm} != {None}:
            raise ValueError(
                "--window, --learning-rate and --clip-norm need a --method; the default sets its own"
            )
        if self.balanced and self.method != "default":
            raise ValueError("--balanced applies to the default method only")
        if self.fisher_images is not None and self.method != "eata":
            raise ValueError("--fisher-images applies to --method eata only")
        if self.group_by not in (None, "folder"):
            raise ValueError(f"--group-by takes only `folder`, for one a person; got {self.group_by!r}")
        if self.group_by and self.no_privacy and self.method != "default":
            raise ValueError(
                "--group-by needs --epsilon or the default method; the original forms have no slots"
            )
        if checks.integer("--batch-size", self.batch_size) > MAX_BATCH_SIZE:
            raise ValueError(f"--batch-size must be at most {MAX_BATCH_SIZE}, got {self.batch_size}")
        if self.window is not None:
            checks.integer("--window", self.window)
        if self.learning_rate is not None:
            checks.positive("--learning-rate", self.learning_rate)
        checks.seed("--insecure-seed", self.insecure_seed)
        checks.probability("delta", self.delta)
        _precision.check(self.precision)
        self._privacy()

    @property
    def unit(self) -> str:
        return "person" if self.group_by else "image"

    @property
    def price(self) -> Price | None:
        """What the run will cost a record; None if it has no guarantee."""
        return price_of(self._privacy())

    @property
    def _batches_per_update(self) -> int:
        return self.window or math.ceil(step_size.RECORDS_PER_UPDATE / self.batch_size)

    def read_size_and_window(self, classifier: Classifier, privacy: Privacy) -> tuple[int, int]:
        """How many records are read for each step of an adapter, and how many steps make a window.

        A private named method reads a batch in equal pieces, to save memory. The original forms cannot,
        because a batch's examples act on each other.
        """
        if self.method == "default" and privacy:  # its step size assumes updates of `privacy.batch_size`
            return min(self.batch_size, privacy.batch_size), self._batches_per_update
        pieces = 1
        if isinstance(privacy, dp_jax.Gaussian):
            most = self.batch_size // max(_MIN_RECORDS_PER_STEP, batching.microbatch_size(classifier))
            pieces = max((count for count in range(1, most + 1) if self.batch_size % count == 0), default=1)
        return self.batch_size // pieces, self._batches_per_update * pieces

    def _privacy(self) -> Privacy:
        clip_norm = step_size.CLIP_NORM if self.clip_norm is None else self.clip_norm
        records_per_update = self.batch_size * self._batches_per_update
        if self.epsilon is not None:
            gaussian = dp_jax.Gaussian.calibrate(
                self.epsilon, delta=self.delta, clip_norm=clip_norm, batch_size=records_per_update
            )
            return dataclasses.replace(gaussian, insecure_seed=self.insecure_seed)
        if self.clip_norm is not None:
            return dp_jax.ClipOnly(clip_norm=clip_norm, batch_size=records_per_update)
        return None

    def adapter_for(self, classifier: Classifier, records: int) -> Adapter:
        """The adapter for a stream of this many records."""
        if self.method == "default":
            return self._default_adapter(classifier, records)
        return self._named_adapter(classifier, records)

    def _default_adapter(self, classifier: Classifier, records: int) -> Adapter:
        privacy, classes = self._privacy(), len(classifier.labels)
        noise = privacy.noise_multiplier if isinstance(privacy, dp_jax.Gaussian) else 0.0
        if self.balanced and not factory.balances(noise, records, classes):
            messages.warn(
                f"--balanced has no effect on {records} records in {classes} classes at this epsilon"
            )
        return factory.build(
            classifier.apply,
            noise_multiplier=noise,
            records=max(records, step_size.RECORDS_PER_UPDATE),  # a shorter stream is padded
            classes=classes,
            balanced=self.balanced,
            trainable=None,
            microbatch_size=batching.microbatch_size(classifier),
            insecure_seed=self.insecure_seed,
        )

    def _named_adapter(self, classifier: Classifier, records: int) -> Adapter:
        privacy = self._privacy()
        if privacy is not None and self.learning_rate is None:
            optimizer = step_size.sgd(privacy, records)
        else:
            published_rate = 0.001 * self.batch_size * self._batches_per_update / 64  # 0.001 for 64 records
            optimizer = optax.sgd(self.learning_rate or published_rate, step_size.MOMENTUM)
        if self.fisher_images is None:
            method = METHODS[self.method]()
        else:
            method = METHODS[self.method](fisher=public_fisher(classifier, Path(self.fisher_images)))
        _, window = self.read_size_and_window(classifier, privacy)
        return adapter(
            classifier.apply,
            method,
            optimizer,
            privacy=privacy,
            trainable=early_norms(classifier.params) if self.method in EARLY_LAYERS_ONLY else None,
            window=window,
            microbatch_size=batching.microbatch_size(classifier),
        )

    def record(self, used: Adapter) -> PrivacyRecord:
        """The guarantee, computed from the mechanism that drew the noise and not from these options."""
        mechanism: dict[str, Any] = {"name": "none", "method": self.method}
        privacy, epsilon = used.privacy, used.epsilon(delta=self.delta)
        if privacy is not None:
            mechanism.update(name="clip_only", clip_norm=privacy.clip_norm, batch_size=privacy.batch_size)
        if isinstance(privacy, dp_jax.Gaussian) and privacy.noise_multiplier:
            mechanism |= {
                "name": "gaussian",
                "noise_multiplier": privacy.noise_multiplier,
                "correlation": privacy.correlation,
                "seeded": privacy.insecure_seed is not None,
            }
        limits: tuple[str, ...] = _NOT_COVERED[self.unit] + _NEVER_COVERED
        if self.fisher_images is not None:
            limits += ("the images given as --fisher-images",)
        return PrivacyRecord(
            epsilon=epsilon,
            delta=self.delta,
            adjacency="replace_one",
            unit=self.unit,
            mechanism=mechanism,
            not_covered=limits if math.isfinite(epsilon) else ("everything: this run has no guarantee",),
        )


def price_of(privacy: Privacy) -> Price | None:
    """What a run with this mechanism costs a record; None if it has no guarantee."""
    if isinstance(privacy, dp_jax.Gaussian) and privacy.noise_multiplier and privacy.insecure_seed is None:
        return Price.of_sums(privacy.noise_multiplier)
    return None


def public_fisher(classifier: Classifier, folder: Path) -> Any:
    """EATA's Fisher information, from a folder of public images."""
    paths = discovery.find(folder)
    batching.require_readable(paths, classifier, folder)
    # Shuffled, since a batch of one class has a far larger mean gradient than EATA's beta expects.
    groups = batching.cut(batching.shuffled(paths, insecure_seed=0), 64)
    batches = batching.read(groups, classifier, 64, "Reading the public images")
    return fisher_information(
        classifier.apply,
        classifier.params,
        (batch.pixels[batch.readable] for batch in batches if batch.readable.any()),
        microbatch_size=batching.microbatch_size(classifier),
    )
