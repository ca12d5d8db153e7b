"""What the user declares about how common each class is. It is public."""

import numpy as np
import numpy.typing as npt

ROUNDING = 0.02  # how far from 1 the sum of rounded shares may be


def checked(
    shares: npt.ArrayLike, classes: int, *, multi_label: bool, name: str = "class_shares"
) -> np.ndarray:
    """The shares as floats. Those of classes that exclude each other are scaled to add up to exactly 1."""
    try:
        values = np.array(shares, float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a sequence of numbers, got {shares!r}") from None
    if values.shape != (classes,):
        raise ValueError(f"{name} needs one share for each of the {classes} classes, got {shares!r}")
    if not multi_label and abs(values.sum() - 1) > ROUNDING:
        raise ValueError(f"the shares in {name} add up to {values.sum():g}, but must add up to 1")
    if wrong := [share for share in values if not 0 <= share <= 1]:
        raise ValueError(f"each share in {name} must lie between 0 and 1, got {wrong[0]:g}")
    if multi_label:
        return values
    if np.count_nonzero(values) < 2:
        raise ValueError(f"{name} gives every image to one class; at least two need a share above 0")
    return values / values.sum()
