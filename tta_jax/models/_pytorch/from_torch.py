"""A `torch.nn.Module` as a classifier."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from _dp_io import checkpoints
from _dp_nn.graphs import export
from tta_jax._core.parameters import PyTree
from tta_jax.models import _errors
from tta_jax.models._classifier import Classifier, Tensors
from tta_jax.models._preprocessing import Preprocessing
from tta_jax.models._pytorch.network import ExportedNetwork


class TorchClassifier(Classifier):
    """A `Classifier` from `from_torch`, which can also give its parameters back to the module."""

    def __init__(self, network: ExportedNetwork, state: Any, stored: Tensors, **settings: Any) -> None:
        super().__init__(network, write=self._write_weights, **settings)
        self._state, self._stored = state, stored

    def state_dict(self, params: PyTree) -> dict[str, Any]:
        """The module's whole state with `params` in it, for `module.load_state_dict`.

        Its tensors are new, and on the CPU. Each keeps its type unless that would round an adapted value.
        """
        state = copy.deepcopy(self._state)  # with the layers' versions, and any entries that are not tensors
        for name, values in self._with_adapted(self._network.tensors(params)).items():
            state[name] = checkpoints.to_pytorch(values)
        return state

    def _with_adapted(self, adapted: Tensors) -> Tensors:
        stored = self._stored
        return stored | {
            name: checkpoints.cast_if_exact(t, stored[name].dtype) for name, t in adapted.items()
        }

    def _write_weights(self, adapted: Tensors, out: Path, _: object) -> None:
        checkpoints.write_tensors(out / checkpoints.WEIGHTS, self._with_adapted(adapted), {"format": "pt"})


def from_torch(
    module: Any,
    *,
    input_shape: Sequence[int],
    labels: Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    multi_label: bool = False,
) -> TorchClassifier:
    """Exports a PyTorch classifier, as it is in evaluation mode, and leaves the module as it was.

    It needs the `torch` extra. After adapting, `module.load_state_dict(classifier.state_dict(params))` puts
    the result into the module.

    Args:
        module: A `torch.nn.Module` that takes one batch, and returns logits or an object with `logits`.
        input_shape: The shape of one example. For images, (3, 224, 224) and (224, 224, 3) mean the same: the
            module gets its channels first, and the classifier's `apply` takes them last. The channels are
            the shorter of the first and the last axis, or the first if they are equal. Examples with other
            than three axes reach the module as they are.
        labels: A name for each logit. By default, its index.
        mean: What `preprocess` subtracts, after it has resized an image to the input's size and scaled it to
            [0, 1].
        std: What `preprocess` then divides by. If neither is given, there is no `preprocess`.
        multi_label: Whether each logit is a yes or no of its own.

    Raises:
        ValueError: Naming the cause, if the module cannot be exported or is no classifier.
    """
    torch = export.require("torch")
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    theirs, ours = _shapes(input_shape)
    with _errors.naming(type(module).__name__):
        preprocessing = _preprocessing(ours, mean, std)
        state, stored = _copy_of_state(module)
        inputs = {"examples": np.zeros((1, *theirs), np.float32)}
        model = export.export(_copy_to_export(module), inputs, field="logits")
        network = ExportedNetwork(model, stored, ours, channels_first=len(ours) == 3)
        names = [str(label) for label in (range(network.outputs) if labels is None else labels)]
        if len(names) != network.outputs:
            raise ValueError(f"it gives {network.outputs} logits, but there are {len(names)} labels")
    return TorchClassifier(
        network,
        state,
        stored,
        preprocessing=preprocessing,
        labels=names,
        multi_label=multi_label or network.through_sigmoid,
    )


def _shapes(input_shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """One example's shape as the module takes it, and as the classifier does."""
    given = np.atleast_1d(np.asarray(input_shape))
    if given.ndim != 1 or given.dtype.kind not in "iu" or (given < 1).any():
        raise ValueError(
            f"input_shape must be positive whole numbers, such as (3, 224, 224); got {input_shape}"
        )
    shape = tuple(given.tolist())
    if len(shape) != 3:
        return shape, shape
    channels, height, width = shape if shape[0] <= shape[2] else (shape[2], *shape[:2])
    return (channels, height, width), (height, width, channels)


def _preprocessing(shape: tuple[int, ...], mean: Any, std: Any) -> Preprocessing | None:
    if mean is None and std is None:
        return None
    if len(shape) != 3:
        raise ValueError(f"mean and std prepare images, but its examples have the shape {shape}")
    height, width, channels = shape
    return Preprocessing(
        shape=(height, width),
        channels=channels,
        resize=(height, width),
        resample=Image.Resampling.BILINEAR,
        rescale=1 / 255,
        mean=0.0 if mean is None else np.ravel(mean).tolist(),
        std=1.0 if std is None else np.ravel(std).tolist(),
    )


def _copy_of_state(module: Any) -> tuple[Any, Tensors]:
    """The `state_dict` with None in place of each tensor, and the tensors as arrays."""
    torch, state = export.require("torch"), module.state_dict()
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    for name, tensor in tensors.items():
        if tensor.is_quantized:
            raise ValueError(f"the tensor {name} is {tensor.dtype}; quantised weights are not supported")
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"the tensor {name} has no values yet")
    state.update(dict.fromkeys(tensors))
    return copy.deepcopy(state), {name: checkpoints.to_numpy(t).copy() for name, t in tensors.items()}


def _copy_to_export(module: Any) -> Any:
    try:
        return copy.deepcopy(module).cpu().float().eval()
    except Exception as error:  # any attribute of the module may refuse to be copied
        raise ValueError(f"it cannot be copied for export: {export.first_cause(error)}") from error
