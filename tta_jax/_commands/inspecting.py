"""What a model takes and gives, and which of its parameters adaptation would change."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tta_jax._core import parameters
from tta_jax._core.named_tensors import NamedTensors
from tta_jax._core.parameters import PyTree, Selector
from tta_jax._default import factory
from tta_jax.models._loading import load_classifier


def matching(patterns: Sequence[str], params: PyTree) -> Selector | None:
    """Selects the parameters whose names match a shell-style pattern; None if there are no patterns."""
    if not patterns:
        return None
    names, chosen = [*map("/".join, parameters.paths_of(params, parameters.by_name(params)))], set()
    if isinstance(params, NamedTensors):  # noise would turn a variance negative, and the model to NaN
        names = [name for name in names if name not in params.roles.statistics]
    for pattern in patterns:
        if not (found := [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(
                f"--trainable '{pattern}' matches no parameter; `dp-tta inspect --all` lists them, "
                f"such as '{names[0]}'"
            )
        chosen.update(found)
    return lambda path: "/".join(path) in chosen


def describe(model: str | Path, *, trainable: Sequence[str], **model_options: Any) -> dict[str, Any]:
    """The result of `dp-tta inspect`. It describes the default method on a long stream."""
    classifier = load_classifier(model, **model_options)
    params = classifier.params
    adapter = factory.default_adapter(
        classifier.apply,
        epsilon=10.0,
        delta=1e-6,
        records=10**6,
        classes=len(classifier.labels),
        multi_label=classifier.multi_label,
        trainable=matching(trainable, params),
    )
    adapted, paths = (
        set(adapter.trainable_paths(params)),
        parameters.paths_of(params, parameters.by_name(params)),
    )
    listed = [
        {"name": "/".join(path), "shape": np.shape(value), "size": np.size(value), "adapted": path in adapted}
        for path, value in zip(paths, jax.tree.leaves(params), strict=True)
    ]
    return {
        "input_shape": classifier.input_shape,
        "labels": classifier.labels,
        "multi_label": classifier.multi_label,
        "parameters": listed,
    }
