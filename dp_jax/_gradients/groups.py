"""Groups of parameters that are clipped apart, and how they divide one guarantee."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax

from _dp_io import checks
from dp_jax._gradients import scales

PyTree = Any
Path = tuple[str, ...]


class Group(NamedTuple):
    name: str
    clip_norm: float
    # The noise's deviation at a noise multiplier of 1. Over all groups, (clip_norm / noise_unit)^2 sums to 1.
    noise_unit: float
    paths: tuple[Path, ...]  # Each leads to a subtree that the group holds.


@dataclasses.dataclass(frozen=True, init=False)
class ClipGroups:
    """A `clip_norm` for `Gaussian`, `ClipOnly` or `Plan` that clips each group of parameters on its own.

    >>> import dp_jax
    >>> labels = {"embedding": "body", "layers": "body", "head": {"kernel": "head", "bias": "body"}}
    >>> groups = dp_jax.ClipGroups({"body": 1.0, "head": 0.25}, labels)
    >>> mechanism = dp_jax.Gaussian.calibrate(4.0, delta=1e-6, clip_norm=groups, batch_size=64)

    A group's noise has the deviation `noise_multiplier * its clip norm / sqrt(its share)`. The shares sum to
    1, so a noise multiplier gives the same epsilon as with one clip norm. An example whose gradient is not
    finite in one group counts as zero in all.

    Args:
        clip_norms: By each group's name, the largest L2 norm of one example's gradient over its tensors.
        labels: A tree like the parameters, with a group's name at each leaf, as for `optax.partition`. A name
            may stand for a whole subtree. Every parameter needs one.
        shares: By each group's name, its part of the guarantee; only their ratios count. By default they are
            the squared clip norms, which gives all parameters the same noise. Equal shares give each group
            noise in proportion to its clip norm.
    """

    _groups: tuple[Group, ...]

    def __init__(
        self, clip_norms: Mapping[str, float], labels: PyTree, *, shares: Mapping[str, float] | None = None
    ) -> None:
        norms = _by_name("clip_norms", clip_norms)
        parts = {name: norm * norm for name, norm in norms.items()}
        if shares is not None:
            parts = _by_name("shares", shares)
        labelled = jax.tree.leaves_with_path(labels)
        if others := [label for _, label in labelled if not isinstance(label, str)]:
            raise ValueError(
                f"labels must be a tree of group names, but holds {others[0]!r}; "
                "make one with jax.tree.map_with_path(name_of, params)"
            )
        for argument, names in (("labels", {label for _, label in labelled}), ("shares", set(parts))):
            if names != set(norms):
                raise ValueError(f"{argument} has the groups {sorted(names)}, but clip_norms has {[*norms]}")
        groups = (
            Group(
                name=name,
                clip_norm=norm,
                noise_unit=scales.checked(
                    f"the clip norm of {name!r}, over the root of its share,",
                    norm * math.sqrt(math.fsum(parts.values()) / parts[name]),
                ),
                paths=tuple(sorted(_path(keys) for keys, label in labelled if label == name)),
            )
            for name, norm in norms.items()
        )
        checks.store(self, _groups=tuple(groups))

    def __repr__(self) -> str:
        return f"ClipGroups({'; '.join(map(_described, self._groups))})"


# With this, a type checker knows that a mechanism made from a number has a number as its `clip_norm`.
ClipNorm = TypeVar("ClipNorm", float, ClipGroups)


def checked(clip_norm: float | ClipGroups) -> float | ClipGroups:
    return clip_norm if isinstance(clip_norm, ClipGroups) else scales.checked("clip_norm", clip_norm)


def of(clip_norm: float | ClipGroups) -> tuple[Group, ...]:
    """The groups, in the order of their names. A number is one group of all the parameters."""
    if isinstance(clip_norm, ClipGroups):
        return clip_norm._groups
    return (Group(name="all", clip_norm=clip_norm, noise_unit=clip_norm, paths=((),)),)


def of_leaves(
    clip_norm: float | ClipGroups, tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> list[Group]:
    """The one group of each leaf of `tree`. Raises unless the labels and the leaves cover each other."""
    if not isinstance(clip_norm, ClipGroups):
        return [*of(clip_norm)] * len(jax.tree.leaves(tree, is_leaf))
    owners = {path: group for group in of(clip_norm) for path in group.paths}

    def labelled_start(path: Path) -> Path:
        for length in range(len(path) + 1):
            if path[:length] in owners:
                return path[:length]
        raise ValueError(
            f"the parameter {_shown(path)} has no label in ClipGroups; "
            "give it one, or freeze it before differentiating"
        )

    starts = [labelled_start(_path(keys)) for keys, _ in jax.tree.leaves_with_path(tree, is_leaf)]
    if unused := owners.keys() - starts:
        raise ValueError(f"ClipGroups has a label at {_shown(min(unused))}, where there is no parameter")
    return [owners[start] for start in starts]


def _by_name(argument: str, values: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(values, Mapping) or not values or not all(isinstance(name, str) for name in values):
        raise ValueError(f"{argument} must be a dictionary from group names to numbers, got {values!r}")
    return {name: scales.checked(f"{argument}[{name!r}]", values[name]) for name in sorted(values)}


def _path(keys: tuple[Any, ...]) -> Path:
    """Names alone, so that a plain dictionary can label any container, such as an NNX state."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _shown(path: Path) -> str:
    return repr("/".join(path))


def _described(group: Group) -> str:
    share, paths = (group.clip_norm / group.noise_unit) ** 2, ", ".join(map(_shown, group.paths))
    return f"{group.name}: clip norm {group.clip_norm} and share {share:.6g} for {paths}"
