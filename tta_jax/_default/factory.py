"""Private adaptation whose settings follow from public facts alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

import dp_jax
from _dp_io import checks
from dp_jax._shared import check_microbatch_size
from tta_jax._core import parameters
from tta_jax._core.adapter import Adapter, AdapterState, Rule
from tta_jax._core.parameters import Adapted, Selector
from tta_jax._core.per_example_model import ApplyFn, PerExampleModel
from tta_jax._default import class_offsets, step_size
from tta_jax._default.balancing_rule import BalancingRule
from tta_jax._methods.method import FullMethod
from tta_jax._methods.private_rule import PrivateRule
from tta_jax._methods.published import tent

_CORRELATION = 0.9
_FEW_CLASSES = 40
_LEAST_UPDATES = 4


def default_adapter(
    apply_fn: ApplyFn,
    *,
    epsilon: float,
    delta: float,
    records: int,
    classes: int,
    features_fn: Callable[[Any, Any], jax.Array] | None = None,
    balanced: bool = False,
    trainable: Selector | None = None,
    microbatch_size: int | None = None,
    ghost_clipping: bool = True,
    insecure_seed: int | None = None,
) -> Adapter:
    """The adapter that `dp-tta adapt` uses. It needs no tuning, and takes batches of any size.

    It updates at most once a batch, so it learns best from batches no larger than `privacy.batch_size`.

    With up to 40 classes and enough records, it evens out the predicted classes through the head's bias,
    if a private test finds that safe, and takes small entropy steps. Otherwise it is Tent with correlated
    noise. Either way the parameters stay within a public distance of the source model, and everything
    that steers it passes through the one mechanism `adapter.privacy`.

    Args:
        apply_fn: As in `adapter`.
        epsilon: The guarantee for replacing one record, over all the models along the stream.
        delta: The probability allowed beyond that bound.
        records: The stream's length, which is public. It sets the step size; the guarantee holds for any
            length, provided that no record is used twice. Records that do not fill a last window of
            `privacy.batch_size` are predicted but not learned from, unless masked slots follow.
        classes: The number of classes; 2 for a single logit.
        features_fn: Optional, and not called: the logits hold all that this adapter needs.
        balanced: Declares that all classes are about equally common in the stream. It skips the private
            test and gains more, but does harm if it is false. It has no effect where Tent is used.
        trainable: As in `adapter`, except that a model without normalisation layers adapts its biases.
        microbatch_size: As in `adapter`.
        ghost_clipping: As in `adapter`.
        insecure_seed: Makes the noise repeatable, and so gives up the guarantee.
    """
    noise = dp_jax.Gaussian.calibrate(epsilon, delta=delta, clip_norm=1.0, batch_size=1).noise_multiplier
    return build(
        apply_fn, noise, records, classes, balanced, trainable, microbatch_size, insecure_seed, ghost_clipping
    )


def balances(noise_multiplier: float, records: int, classes: int) -> bool:
    """Whether the stream is long enough, for its classes and noise, to learn class offsets."""
    window = class_offsets.window(classes, noise_multiplier)
    return classes <= _FEW_CLASSES and records >= _LEAST_UPDATES * window


def build(
    apply_fn: ApplyFn,
    noise_multiplier: float,
    records: int,
    classes: int,
    balanced: bool,
    trainable: Selector | None,
    microbatch_size: int | None,
    insecure_seed: int | None,
    ghost_clipping: bool = True,
) -> Adapter:
    """`default_adapter`, for a noise multiplier that is already known."""
    records, classes = checks.integer("records", records), max(2, checks.integer("classes", classes))
    check_microbatch_size(microbatch_size)
    privacy = dp_jax.Gaussian(
        clip_norm=step_size.CLIP_NORM,
        noise_multiplier=noise_multiplier,
        batch_size=step_size.RECORDS_PER_UPDATE,
        correlation=_CORRELATION,
        insecure_seed=insecure_seed,
    )
    select = functools.partial(parameters.select, trainable=trainable, or_biases=True)
    common: dict[str, Any] = {
        "select": select,
        "microbatch_size": microbatch_size,
        "ghost_clipping": ghost_clipping,
    }
    rule: Rule
    if balances(noise_multiplier, records, classes):
        # Each update corrects the last few, so their noise has little time to cancel. Hence less correlation.
        privacy = dataclasses.replace(
            privacy, batch_size=class_offsets.window(classes, noise_multiplier), correlation=0.5
        )
        rule = BalancingRule(privacy=privacy, classes=classes, balanced=balanced, **common)
    else:
        optimizer, radius = step_size.sgd(privacy, records), step_size.radius(classes)
        rule = BoundedRule(
            method=FullMethod.of(tent()), optimizer=optimizer, privacy=privacy, radius=radius, **common
        )
    return Adapter(privacy, apply_fn, rule, min(privacy.batch_size, records), _window_in_records=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundedRule(PrivateRule):
    """A private method whose parameters stay within `radius` of the source model."""

    radius: float

    def update(self, model: PerExampleModel, state: AdapterState, mean: Adapted) -> AdapterState:
        state = super().update(model, state, mean)
        source = model.source(state.adapted)
        return state.replace(adapted=step_size.within(self.radius, state.adapted, source))
