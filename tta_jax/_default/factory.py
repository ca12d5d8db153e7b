"""Private adaptation whose settings follow from public facts alone."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import dp_jax
from _dp_io import checks
from dp_jax._shared import check_microbatch_size
from tta_jax._core import parameters
from tta_jax._core.adapter import Adapter
from tta_jax._core.parameters import PyTree, Selector
from tta_jax._core.per_example_model import ApplyFn
from tta_jax._core.per_example_rule import PerExampleRule
from tta_jax._default import batch_norm, class_offsets, declared_shares, spread_rule, step_size
from tta_jax._default.balancing_rule import BalancingRule
from tta_jax._default.bounded_rule import BoundedRule
from tta_jax._default.shares_rule import SharesRule
from tta_jax._default.spread_rule import SpreadRule
from tta_jax._default.two_classes import EvenBoundedRule
from tta_jax._methods.method import FullMethod
from tta_jax._methods.published import tent

_CORRELATION = 0.9
_SHORT_CORRELATION = 0.5  # for noise that has only a few steps in which to cancel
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
    class_shares: Sequence[float] | np.ndarray | None = None,
    multi_label: bool = False,
    trainable: Selector | None = None,
    microbatch_size: int | None = None,
    ghost_clipping: bool = True,
    insecure_seed: int | None = None,
) -> Adapter:
    """The adapter that `dp-tta adapt` uses. It needs no tuning, and takes batches of any size.

    It updates at most once a batch, so it learns best from batches no larger than `privacy.batch_size`.

    With up to 40 classes and enough records, it evens out the predicted classes through the head's bias,
    if a private test finds that safe, and takes small entropy steps. With `class_shares`, it holds them near
    those instead. With up to 40 labels of a multi-label model, it widens each label's logits. Otherwise it
    is Tent with correlated noise. The parameters always stay within a public distance of the source model,
    and everything that steers it passes through the one mechanism `adapter.privacy`.

    Args:
        apply_fn: As in `adapter`.
        epsilon: The guarantee for replacing one record, over all the models along the stream.
        delta: The probability allowed beyond that bound.
        records: The stream's length, which is public. It sets the step size; the guarantee holds for any
            length, provided that no record is used twice. Records that do not fill a last window of
            `privacy.batch_size` are predicted but not learned from, unless masked slots follow.
        classes: The number of classes; 2 for a single logit. With `multi_label`, the number of logits.
        features_fn: Optional, and not called: the logits hold all that this adapter needs.
        balanced: Declares that all classes are about equally common in the stream. It skips the private
            test and gains more, but does harm if it is false. It has no effect where Tent is used.
        class_shares: Declares how common each class is in the stream, in the order of the logits:
            two shares for a single logit. They are public, and add up to 1, except that with `multi_label`
            each is its label's prevalence. They act through the head's bias, so they need one that
            `adapter.trainable_paths` lists, at most 40 classes, and one window of records.
        multi_label: Whether each logit is a yes or no of its own, read through a sigmoid.
        trainable: As in `adapter`, except that a model without normalisation layers adapts its biases.
        microbatch_size: As in `adapter`.
        ghost_clipping: As in `adapter`.
        insecure_seed: Makes the noise repeatable, and so gives up the guarantee.
    """
    noise = dp_jax.Gaussian.calibrate(epsilon, delta=delta, clip_norm=1.0, batch_size=1).noise_multiplier
    adapter = build(
        apply_fn,
        noise_multiplier=noise,
        records=records,
        classes=classes,
        balanced=balanced,
        class_shares=class_shares,
        multi_label=multi_label,
        trainable=trainable,
        microbatch_size=microbatch_size,
        insecure_seed=insecure_seed,
        ghost_clipping=ghost_clipping,
    )
    if class_shares is not None and (reason := _why_no_offsets(noise, records, classes, multi_label)):
        warnings.warn(f"class_shares has no effect, because {reason}", stacklevel=2)
    return adapter


def balances(noise_multiplier: float, records: int, classes: int) -> bool:
    """Whether the stream is long enough, for its classes and noise, to learn class offsets."""
    window = class_offsets.window(classes, noise_multiplier)
    return classes <= _FEW_CLASSES and records >= _LEAST_UPDATES * window


def least_records(noise_multiplier: float, classes: int) -> int:
    """The length below which a stream is too short for the default to help, unless shares are declared.

    With ten classes, the gains begin where class balancing does. More classes get the same figure: bounded
    Tent helps a model of 1,000 on streams far shorter than four windows of class balancing.
    """
    return _LEAST_UPDATES * class_offsets.window(min(classes, 10), noise_multiplier)


def why_shares_are_unused(
    params: PyTree,
    *,
    noise_multiplier: float,
    records: int,
    classes: int,
    multi_label: bool,
    balanced: bool = False,
) -> str | None:
    """Why `class_shares`, or else `balanced`, cannot be used, as a clause to follow "because"; or None."""
    if reason := _why_no_offsets(noise_multiplier, records, classes, multi_label, balanced):
        return reason
    if not parameters.head_bias(params, classes):
        return f"no single dense layer of the model has a bias for its {_outputs(classes, multi_label)}"
    return None


def _why_no_offsets(
    noise_multiplier: float, records: int, classes: int, multi_label: bool, balanced: bool = False
) -> str | None:
    """The reasons that hold whatever the model's layers are."""
    if classes > _FEW_CLASSES:
        return (
            f"the model has {_outputs(classes, multi_label)}, and shares are used for at most {_FEW_CLASSES}"
        )
    least = _records_for_shares(noise_multiplier, classes)
    if balanced:
        least = _LEAST_UPDATES * class_offsets.window(classes, noise_multiplier)
    if records < least:
        return f"the stream has {records} records, and shares need {least} at this epsilon"
    return None


def _outputs(classes: int, multi_label: bool) -> str:
    return f"{classes} {'labels' if multi_label else 'classes'}"


def _records_for_shares(noise_multiplier: float, classes: int) -> int:
    """One window, which for two classes is half as long, since each record measures both."""
    return class_offsets.window(classes, noise_multiplier) // (2 if classes == 2 else 1)


def build(
    apply_fn: ApplyFn,
    *,
    noise_multiplier: float,
    records: int,
    classes: int,
    balanced: bool,
    multi_label: bool,
    trainable: Selector | None,
    microbatch_size: int | None,
    insecure_seed: int | None,
    ghost_clipping: bool = True,
    live: bool = False,
    class_shares: Sequence[float] | np.ndarray | None = None,
) -> Adapter:
    """`default_adapter`, for a noise multiplier that is already known.

    `live` is for a service. Each of its restarts leaves the last noise uncancelled, which is the larger the
    stronger the correlation. And its stream has no end, so `records` is how many it should remember.
    """
    records, classes = checks.integer("records", records), checks.integer("classes", classes)
    classes = classes if multi_label else max(2, classes)
    check_microbatch_size(microbatch_size)
    if balanced and multi_label:
        raise ValueError(
            "balanced=True describes classes that exclude each other, so not with multi_label=True"
        )
    shares = None
    if class_shares is not None:
        if balanced:
            raise ValueError("balanced=True declares even shares, so give it or class_shares, not both")
        shares = declared_shares.checked(class_shares, classes, multi_label=multi_label)
        if _why_no_offsets(noise_multiplier, records, classes, multi_label):
            shares = None
        elif not multi_label and np.ptp(shares) == 0 and balances(noise_multiplier, records, classes):
            shares, balanced = None, True

    def settings(window: int, correlation: float = _SHORT_CORRELATION) -> dict[str, Any]:
        """What every rule takes."""
        privacy = dp_jax.Gaussian(
            clip_norm=step_size.CLIP_NORM,
            noise_multiplier=noise_multiplier,
            batch_size=window,
            correlation=correlation,
            insecure_seed=insecure_seed,
        )
        return {
            "privacy": privacy,
            "select": functools.partial(parameters.select, trainable=trainable, or_biases=True),
            "microbatch_size": microbatch_size,
            "ghost_clipping": ghost_clipping,
        }

    window = class_offsets.window(classes, noise_multiplier)
    rule: PerExampleRule
    if multi_label and classes <= _FEW_CLASSES:
        rule = _spread(settings(window), records, classes, shares)
    elif shares is not None and classes == 2:
        rule = _spread(settings(_records_for_shares(noise_multiplier, 2)), records, 1, shares[1:])
    elif shares is not None:
        rule = SharesRule(shares=shares, **settings(window))
    elif balances(noise_multiplier, records, classes):
        rule = BalancingRule(classes=classes, balanced=balanced, **settings(window))
    elif classes == 2 and not balanced:
        common = settings(step_size.RECORDS_PER_UPDATE)
        rule = EvenBoundedRule(tent=_bounded_tent(common, records, classes, multi_label, live), **common)
    else:
        common = settings(step_size.RECORDS_PER_UPDATE, _SHORT_CORRELATION if live else _CORRELATION)
        rule = _bounded_tent(common, records, classes, multi_label, live)
    privacy = rule.privacy
    return Adapter(privacy, apply_fn, rule, min(privacy.batch_size, records), _window_in_records=True)


def _spread(common: dict[str, Any], records: int, labels: int, prevalences: np.ndarray | None) -> SpreadRule:
    optimizer = step_size.sgd(common["privacy"], records, spread_rule.GRADIENT_DRIFT)
    return SpreadRule(labels=labels, prevalences=prevalences, optimizer=optimizer, **common)


def _bounded_tent(
    common: dict[str, Any], records: int, classes: int, multi_label: bool, live: bool
) -> BoundedRule:
    sgd = functools.partial(step_size.sgd, common["privacy"], records)
    return BoundedRule(
        method=FullMethod.of(tent(multi_label=multi_label)),
        optimizer=sgd(),
        # A multi-label prediction has no one confidence to weight it by.
        batch_norm_optimizer=None if multi_label else sgd(batch_norm.GRADIENT_DRIFT),
        radius=step_size.radius(2 if multi_label else classes),
        # The radius alone would let an endless stream go many times as far as the step size was chosen for.
        forgetting=min(1.0, step_size.RECORDS_PER_UPDATE / records) if live else 0.0,
        **common,
    )
