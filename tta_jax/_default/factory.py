"""Private adaptation whose settings follow from public facts alone."""

import functools
import math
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
from tta_jax._default import batch_norm, class_offsets, conditions, declared_shares, spread_rule, step_size
from tta_jax._default.alignment.reference_images import ReferenceImages
from tta_jax._default.alignment.rules import AligningBalancingRule, AligningRule
from tta_jax._default.alignment.steps import AligningSteps
from tta_jax._default.balancing_rule import BalancingRule
from tta_jax._default.bounded_rule import BoundedRule
from tta_jax._default.shares_rule import SharesRule
from tta_jax._default.spread_rule import SpreadRule
from tta_jax._default.two_classes import EvenBoundedRule
from tta_jax._methods.method import FullMethod
from tta_jax._methods.published import tent

_CORRELATION = 0.9  # a long stream could cancel more with a larger one, but each restart would cost more
_SHORT_CORRELATION = 0.5  # for noise that has only a few steps in which to cancel
_MOST_NOISE_FOR_BOTH = 3.0  # aligning and class balancing share the clip norm from about epsilon 3 up

Settings = Callable[..., dict[str, Any]]  # from a window and a correlation to what every rule takes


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
    reference: PyTree | None = None,
    trainable: Selector | None = None,
    microbatch_size: int | None = None,
    ghost_clipping: bool = True,
    approximate_gradients: bool = False,
    insecure_seed: int | None = None,
) -> Adapter:
    """The adapter that `dp-tta adapt` uses. It needs no tuning, and takes batches of any size.

    It updates at most once a batch, so it learns best from batches no larger than `privacy.batch_size`.

    With up to 40 classes and enough records, it evens out the predicted classes through the head's bias,
    if a private test finds that safe, and takes small entropy steps. With `class_shares`, it holds them near
    those instead. With `reference`, it makes each layer's statistics on the stream like those on these
    images. With up to 40 labels of a multi-label model, it widens each label's logits. Otherwise it is Tent
    with correlated noise; for many classes under much noise, a loss that bears noise better replaces entropy.
    The parameters always stay within a public distance of the source model, and all that it learns from the
    stream passes through the one mechanism `adapter.privacy`.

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
        reference: One batch of 64 or more PUBLIC examples from the model's own domain, as `apply_fn` takes
            them. They need no labels, get no protection, and must not be in the stream. `init` measures the
            model on up to 512 of them. They are used for 3 to 40 classes, and for more if the network has
            batch normalisation; with so many, their mix of classes must be like the stream's. A declaration
            of shares or balance comes first. If unused, they warn.
        trainable: As in `adapter`, except that a model without normalisation layers adapts its biases.
        microbatch_size: As in `adapter`.
        ghost_clipping: As in `adapter`.
        approximate_gradients: Takes a quicker backward pass through a transformer as wide as ViT-B, and so
            gains a few points less. The guarantee is the same. It cannot be used with `reference`.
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
        approximate_gradients=approximate_gradients,
        reference=reference,
    )
    if class_shares is not None and (
        reason := conditions.why_no_offsets(noise, records, classes, multi_label)
    ):
        warnings.warn(f"class_shares has no effect, because {reason}", stacklevel=2)
    return adapter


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
    approximate_gradients: bool = False,
    live: bool = False,
    class_shares: Sequence[float] | np.ndarray | None = None,
    reference: PyTree | None = None,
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
    if approximate_gradients and reference is not None:
        raise ValueError("reference needs exact gradients, so give it or approximate_gradients, not both")
    shares = None
    if class_shares is not None:
        if balanced:
            raise ValueError("balanced=True declares even shares, so give it or class_shares, not both")
        shares = declared_shares.checked(class_shares, classes, multi_label=multi_label)
        if conditions.why_no_offsets(noise_multiplier, records, classes, multi_label):
            shares = None
        elif (
            not multi_label
            and np.ptp(shares) == 0
            and conditions.balances(noise_multiplier, records, classes)
        ):
            shares, balanced = None, True

    shares_act = shares is not None or (balanced and conditions.balances(noise_multiplier, records, classes))
    unused = conditions.why_reference_is_unused(
        classes=classes, multi_label=multi_label, shares_act=shares_act
    )
    if reference is not None and unused:
        warnings.warn(f"reference has no effect, because {unused}", stacklevel=3)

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
            "approximate_gradients": approximate_gradients,
        }

    window = class_offsets.window(classes, noise_multiplier)
    images = None if reference is None or unused else ReferenceImages.of(reference, microbatch_size)
    rule: PerExampleRule
    if images:
        rule = _aligning(settings, apply_fn, images, noise_multiplier, records, classes, live)
    elif multi_label and classes <= conditions.FEW_CLASSES:
        rule = _spread(settings(window), records, classes, shares)
    elif shares is not None and classes == 2:
        rule = _spread(settings(conditions.records_for_shares(noise_multiplier, 2)), records, 1, shares[1:])
    elif shares is not None:
        rule = SharesRule(shares=shares, **settings(window))
    elif conditions.balances(noise_multiplier, records, classes):
        rule = BalancingRule(classes=classes, balanced=balanced, **settings(window))
    elif classes == 2 and not balanced:
        common = settings(step_size.RECORDS_PER_UPDATE)
        rule = EvenBoundedRule(tent=_bounded_tent(common, records, classes, multi_label, live), **common)
    else:
        common = settings(step_size.RECORDS_PER_UPDATE, _SHORT_CORRELATION if live else _CORRELATION)
        rule = _bounded_tent(common, records, classes, multi_label, live)
    privacy = rule.privacy
    return Adapter(
        privacy,
        apply_fn,
        rule,
        min(privacy.batch_size, records),
        _window_in_records=True,
        _reference=images.batches if images else (),
    )


def _aligning(
    settings: Settings,
    apply_fn: ApplyFn,
    images: ReferenceImages,
    noise_multiplier: float,
    records: int,
    classes: int,
    live: bool,
) -> PerExampleRule:
    if noise_multiplier <= _MOST_NOISE_FOR_BOTH and conditions.balances(noise_multiplier, records, classes):
        window = class_offsets.window(classes, noise_multiplier)
        steps = AligningSteps(apply_fn, images, math.ceil(records / window))
        return AligningBalancingRule(steps=steps, classes=classes, balanced=False, **settings(window))
    steps = AligningSteps(apply_fn, images, math.ceil(records / step_size.RECORDS_PER_UPDATE))
    correlation = _SHORT_CORRELATION if live else _CORRELATION
    if classes <= conditions.FEW_CLASSES:
        common = settings(step_size.RECORDS_PER_UPDATE, min(correlation, steps.best_correlation()))
        return AligningRule(steps=steps, without_batch_norm=None, **common)
    # Whether the network has batch normalisation shows only in `init`, so both rules share Tent's mechanism.
    common = settings(step_size.RECORDS_PER_UPDATE, correlation)
    return AligningRule(
        steps=steps, without_batch_norm=_bounded_tent(common, records, classes, False, live), **common
    )


def _spread(common: dict[str, Any], records: int, labels: int, prevalences: np.ndarray | None) -> SpreadRule:
    optimizer = step_size.sgd(common["privacy"], records, spread_rule.GRADIENT_DRIFT)
    return SpreadRule(labels=labels, prevalences=prevalences, optimizer=optimizer, **common)


def _bounded_tent(
    common: dict[str, Any], records: int, classes: int, multi_label: bool, live: bool
) -> BoundedRule:
    sgd = functools.partial(step_size.sgd, common["privacy"], records)
    many_classes = classes > conditions.FEW_CLASSES and not multi_label
    return BoundedRule(
        method=FullMethod.of(tent(multi_label=multi_label)),
        optimizer=sgd(),
        # A multi-label prediction has no one confidence to weight it by.
        batch_norm_optimizer=None if multi_label else sgd(batch_norm.GRADIENT_DRIFT),
        limits=step_size.Limits.of(common["privacy"], records) if many_classes else None,
        radius=step_size.radius(2 if multi_label else classes),
        # The radius alone would let an endless stream go many times as far as the step size was chosen for.
        forgetting=min(1.0, step_size.RECORDS_PER_UPDATE / records) if live else 0.0,
        **common,
    )
