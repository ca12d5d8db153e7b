"""How a folder is to be adapted: checked before any slow work, then turned into an adapter."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import optax

import dp_jax
from _dp_io import checks, messages
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import Price, chains
from tta_jax._commands import class_shares, inspecting, public_images, work_folder
from tta_jax._commands.method_names import EARLY_LAYERS_ONLY, METHODS
from tta_jax._core import parameters
from tta_jax._core.adapter import Adapter, Privacy
from tta_jax._core.parameters import PyTree, Selector
from tta_jax._default import conditions, factory, step_size
from tta_jax._images import batching
from tta_jax._images.image_set import open_images
from tta_jax._methods.factory import adapter
from tta_jax._restarts import snapshots
from tta_jax._verdict import budget as verdict_budget
from tta_jax.models import _precision
from tta_jax.models._classifier import Classifier

MAX_BATCH_SIZE = 4096
_MIN_RECORDS_PER_STEP = 64

_NOT_COVERED = {
    "image": (
        "copies of an image, and several images of one person: each file is a separate record",
        "the number of images",
    ),
    "person": (
        "a person who has two folders or ids, and copies of their images under another person",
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
    class_shares: Any = None  # a file or a mapping; after `fitted_to`, a share for each class
    reference_images: str | Path | None = None
    no_verdict: bool = False
    batch_size: int = 64
    window: int | None = None
    learning_rate: float | None = None
    clip_norm: float | None = None
    fisher_images: str | Path | None = None
    precision: str = "auto"
    approximate_gradients: bool = False
    group_by: str | None = None
    trainable: Sequence[str] | str | None = None

    def __post_init__(self) -> None:
        checks.store(self, trainable=[self.trainable] if isinstance(self.trainable, str) else self.trainable)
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
        if self.balanced and self.class_shares is not None:
            raise ValueError("--balanced declares even shares, so give it or --class-shares, not both")
        if self.fisher_images is not None and self.method != "eata":
            raise ValueError("--fisher-images applies to --method eata only")
        if self.reference_images is not None and self.method != "default":
            raise ValueError("--reference-images applies to the default method only")
        if self.approximate_gradients and (self.method != "default" or self.reference_images is not None):
            raise ValueError("--approximate-gradients needs the default method, without --reference-images")
        if self.group_by == "":
            raise ValueError("--group-by is empty; give `folder`, or the column that names each person")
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
    def public_folders(self) -> dict[str, str | Path]:
        """The images that are used without noise, by their flag."""
        folders = {"--fisher-images": self.fisher_images, "--reference-images": self.reference_images}
        return {flag: folder for flag, folder in folders.items() if folder is not None}

    @property
    def price(self) -> Price | None:
        """What the run will cost a record; None if it has no guarantee."""
        return None if self.no_privacy or self.insecure_seed is not None else Price.of_sums(self._noise)

    @functools.cached_property
    def _noise(self) -> float:
        """The noise multiplier of one sum that would cost what the whole run does; 0 without privacy."""
        if self.epsilon is None:
            return 0.0
        return dp_jax.Gaussian.calibrate(
            self.epsilon, delta=self.delta, clip_norm=1.0, batch_size=1
        ).noise_multiplier

    def _noise_for(self, share: float) -> float:
        """The noise multiplier of a part that takes this share of mu squared, rounded up."""
        return self._noise if share == 1 else self._noise / math.sqrt(share) * (1 + 1e-12)

    @property
    def _verdict_share(self) -> float:
        return 0.0 if self.no_verdict else verdict_budget.SHARE

    @property
    def verdict_noise(self) -> float | None:
        """The noise multiplier of the verdict's sum; None if there is no verdict."""
        return None if self.no_verdict else self._noise_for(self._verdict_share)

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
            return dp_jax.Gaussian(
                clip_norm=clip_norm,
                noise_multiplier=self._noise_for(1 - self._verdict_share),
                batch_size=records_per_update,
                insecure_seed=self.insecure_seed,
            )
        if self.clip_norm is not None:
            return dp_jax.ClipOnly(clip_norm=clip_norm, batch_size=records_per_update)
        return None

    def _selector(self, classifier: Classifier) -> Selector | None:
        return inspecting.matching(self.trainable or (), classifier.params)

    def fitted_to(self, classifier: Classifier) -> Self:
        """The options with the class shares read. Raises if they cannot be used with this model."""
        if classifier.multi_label and (self.balanced or self.method not in ("default", "tent")):
            raise ValueError(
                "a multi-label model takes the default method or --method tent, without --balanced"
            )
        if self.class_shares is None:
            return self
        shares = class_shares.read(self.class_shares, classifier.labels, multi_label=classifier.multi_label)
        return dataclasses.replace(self, class_shares=shares.tolist())

    def declared_shares(self, classifier: Classifier) -> np.ndarray | None:
        if self.balanced:
            return np.full(len(classifier.labels), 1 / len(classifier.labels))
        return None if self.class_shares is None else np.array(self.class_shares)

    def _why_shares_are_unused(self, classifier: Classifier, records: int) -> str | None:
        return conditions.why_shares_are_unused(
            classifier.params,
            noise_multiplier=self._noise_for(1 - self._verdict_share),
            records=records,
            classes=len(classifier.labels),
            multi_label=classifier.multi_label,
            balanced=self.balanced,
        )

    def warn_of_little_use(self, classifier: Classifier, records: int) -> None:
        """Call it before the ledger is charged. It reads public facts alone."""
        noise, classes = self._noise_for(1 - self._verdict_share), len(classifier.labels)
        shares_help = False
        if self.method == "default" and self.declared_shares(classifier) is not None:
            why_not = self._why_shares_are_unused(classifier, records)
            if not (shares_help := why_not is None):
                flag = "--balanced" if self.balanced else "--class-shares"
                messages.warn(f"{flag} has no effect on the adaptation, because {why_not}")
        if noise and not shares_help and records < (least := conditions.least_records(noise, classes)):
            messages.warn(
                f"{records} {'people' if self.group_by else 'records'} are probably too few to help at "
                f"epsilon {self.epsilon:g}, and still spend it; plan on {least:,} or more"
            )

    def pinned(self, classifier: Classifier, parent: PrivacyRecord | None) -> dict[str, Any]:
        """What must stay the same when a run carries on. The precision may change with the machine."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del options["precision"], options["no_verdict"], options["reference_images"]
        reference = self.reference_images and work_folder.digest_of(
            open_images(self.reference_images).records
        )
        recipe = dataclasses.asdict(classifier._require_preprocessing())
        return options | {
            "fisher_images": self.fisher_images is not None,
            "reference_images_digest": reference,
            "verdict_share": self._verdict_share,
            "multi_label": classifier.multi_label,
            "model_digest": snapshots.digest(classifier.params),
            "model's earlier runs": parent and (chains.links(parent) if parent.private else "not private"),
            **{f"preprocessing's {name}": value for name, value in recipe.items()},
        }

    def params_for(self, classifier: Classifier) -> PyTree:
        """The parameters to compute with. A matrix that is rounded to bfloat16 cannot be adapted."""
        params = classifier._network.in_precision(self.precision)
        selector, by_name = self._selector(classifier), parameters.by_name(params)
        chosen = parameters.select(classifier.params, selector) if selector else {}
        if all(by_name[name].dtype == value.dtype for name, value in chosen.items()):
            return params
        if self.precision != "auto":
            raise ValueError("--trainable chooses matrices that --precision bfloat16 freezes; leave one out")
        return classifier.params

    def adapter_for(self, classifier: Classifier, records: int, *, live: bool = False) -> Adapter:
        """The adapter for a stream of this many records. `live` is as in `factory.build`."""
        if self.method == "default":
            return self._default_adapter(classifier, records, live)
        return self._named_adapter(classifier, records)

    def _default_adapter(self, classifier: Classifier, records: int, live: bool) -> Adapter:
        records = max(records, step_size.RECORDS_PER_UPDATE)  # a shorter stream is padded
        reference = self._reference(classifier, records)
        built = factory.build(
            classifier.apply,
            noise_multiplier=self._noise_for(1 - self._verdict_share),
            records=records,
            classes=len(classifier.labels),
            # Reference images are read only if a declaration cannot act.
            balanced=self.balanced and reference is None,
            class_shares=self.class_shares if reference is None else None,
            live=live,
            approximate_gradients=self.approximate_gradients,
            multi_label=classifier.multi_label,
            trainable=self._selector(classifier),
            microbatch_size=batching.microbatch_size(classifier),
            insecure_seed=self.insecure_seed,
            reference=reference,
        )
        if reference is not None:  # now, so that a model that cannot use them is refused before any charge
            with messages.busy("Measuring the reference images"):
                built.init(classifier.params)
        return built

    def _reference(self, classifier: Classifier, records: int) -> np.ndarray | None:
        if self.reference_images is None:
            return None
        declared = self.declared_shares(classifier) is not None
        if why_not := conditions.why_reference_is_unused(
            classes=len(classifier.labels),
            multi_label=classifier.multi_label,
            shares_act=declared and not self._why_shares_are_unused(classifier, records),
            may_have_batch_norm=parameters.has_batch_norm(classifier.params),
        ):
            messages.warn(f"--reference-images has no effect, because {why_not}")
            return None
        images = public_images.reference(classifier, self.reference_images)
        if len(classifier.labels) > conditions.FEW_CLASSES:
            messages.warn(
                f"with over {conditions.FEW_CLASSES} classes, --reference-images can do harm unless they "
                "have about the same mix of classes as the stream"
            )
        return images

    def _named_adapter(self, classifier: Classifier, records: int) -> Adapter:
        privacy = self._privacy()
        if privacy is not None and self.learning_rate is None:
            optimizer = step_size.sgd(privacy, records)
        else:
            published_rate = 0.001 * self.batch_size * self._batches_per_update / 64  # 0.001 for 64 records
            optimizer = optax.sgd(self.learning_rate or published_rate, step_size.MOMENTUM)
        trainable = self._selector(classifier)
        if trainable is None and self.method in EARLY_LAYERS_ONLY:
            trainable = classifier._network.early_norms()
        options: dict[str, Any] = {"multi_label": True} if classifier.multi_label else {}
        if self.fisher_images is not None:
            options["fisher"] = public_images.fisher(classifier, Path(self.fisher_images), trainable)
        _, window = self.read_size_and_window(classifier, privacy)
        return adapter(
            classifier.apply,
            METHODS[self.method](**options),
            optimizer,
            privacy=privacy,
            trainable=trainable,
            window=window,
            microbatch_size=batching.microbatch_size(classifier),
        )

    def record(self, used: Adapter, *, also_not_covered: tuple[str, ...] = ()) -> PrivacyRecord:
        """The guarantee of the adaptation and the verdict together, checked against the noise of each."""
        mechanism: dict[str, Any] = {"name": "none", "method": self.method}
        privacy, epsilon = used.privacy, math.inf
        if privacy is not None:
            mechanism.update(name="clip_only", clip_norm=privacy.clip_norm, batch_size=privacy.batch_size)
        if isinstance(privacy, dp_jax.Gaussian) and privacy.noise_multiplier:
            # The parts' mu squared adds. Together they cost at most what the ledger is charged.
            noise = privacy.noise_multiplier
            if (verdict := self.verdict_noise) is not None:
                noise *= verdict / math.hypot(noise, verdict)
            if noise < self._noise:
                raise RuntimeError("the run's noise is less than its epsilon needs; this is a bug in dp-jax")
            epsilon = dataclasses.replace(privacy, noise_multiplier=self._noise).epsilon(delta=self.delta)
            mechanism |= {
                "name": "gaussian",
                "noise_multiplier": self._noise,
                "verdict_share": self._verdict_share,
                "correlation": privacy.correlation,
                "seeded": privacy.insecure_seed is not None,
            }
        limits: tuple[str, ...] = _NOT_COVERED[self.unit] + _NEVER_COVERED + also_not_covered
        limits += tuple(f"the images given as {flag}" for flag in self.public_folders)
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
