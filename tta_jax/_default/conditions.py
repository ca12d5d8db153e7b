"""When each of the default's rules applies, and why a declaration or reference images go unused."""

from tta_jax._core import parameters
from tta_jax._core.parameters import PyTree
from tta_jax._default import class_offsets

FEW_CLASSES = 40
_LEAST_UPDATES = 4
NEEDS_BATCH_NORM = (
    f"Tent gains more for a model that has over {FEW_CLASSES} classes and no batch normalisation"
)


def balances(noise_multiplier: float, records: int, classes: int) -> bool:
    """Whether the stream is long enough, for its classes and noise, to learn class offsets."""
    window = class_offsets.window(classes, noise_multiplier)
    return classes <= FEW_CLASSES and records >= _LEAST_UPDATES * window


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
    if reason := why_no_offsets(noise_multiplier, records, classes, multi_label, balanced):
        return reason
    if not parameters.head_bias(params, classes):
        return f"no single dense layer of the model has a bias for its {_outputs(classes, multi_label)}"
    return None


def why_reference_is_unused(
    *, classes: int, multi_label: bool, shares_act: bool, may_have_batch_norm: bool = True
) -> str | None:
    """Why reference images are not used, as a clause to follow "because"; or None."""
    if multi_label or classes <= 2:
        return "aligning a two-class or multi-label model can cost a rare class its recall"
    if shares_act:
        return "the declared shares steer the adaptation instead"
    if classes > FEW_CLASSES and not may_have_batch_norm:
        return NEEDS_BATCH_NORM
    return None


def why_no_offsets(
    noise_multiplier: float, records: int, classes: int, multi_label: bool, balanced: bool = False
) -> str | None:
    """The reasons that hold whatever the model's layers are."""
    if classes > FEW_CLASSES:
        return (
            f"the model has {_outputs(classes, multi_label)}, and shares are used for at most {FEW_CLASSES}"
        )
    least = records_for_shares(noise_multiplier, classes)
    if balanced:
        least = _LEAST_UPDATES * class_offsets.window(classes, noise_multiplier)
    if records < least:
        return f"the stream has {records} records, and shares need {least} at this epsilon"
    return None


def _outputs(classes: int, multi_label: bool) -> str:
    return f"{classes} {'labels' if multi_label else 'classes'}"


def records_for_shares(noise_multiplier: float, classes: int) -> int:
    """One window, which for two classes is half as long, since each record measures both."""
    return class_offsets.window(classes, noise_multiplier) // (2 if classes == 2 else 1)
