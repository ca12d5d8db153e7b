"""A pretrained image classifier: its network, how its images are prepared, and how it is saved."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from PIL import Image

from _dp_io import files
from tta_jax._core.parameters import PyTree, Selector
from tta_jax.models._preprocessing import Preprocessing

Tensors = dict[str, np.ndarray]
# Fills a folder with a model of these tensors. A format that is one file also keeps the privacy record in it.
Writer = Callable[[Tensors, Path, Mapping[str, Any]], None]


class Network(Protocol):
    """What computes the logits: a Flax module that we wrote, or the model's own graph."""

    params: PyTree
    input_shape: tuple[int, ...]

    def apply(self, params: PyTree, images: jax.Array | np.ndarray) -> jax.Array:
        """The logits [B, K]."""

    def tensors(self, params: PyTree) -> Tensors:
        """`params` under the names, and in the layout, of the model's source."""

    def in_precision(self, precision: str) -> PyTree:
        """The parameters to compute with, for a choice of `--precision`."""

    def early_norms(self) -> Selector:
        """Selects what SAR and DeYO adapt: not the final norm, nor those in the last quarter of the model."""


class Classifier:
    """A pretrained image classifier, with the preprocessing that it was trained with.

    Get one from `load_classifier` or `from_torch`; its constructor is internal. `apply` and `params` are what
    the adapters take, and `save` writes adapted parameters in the format that the model came in.

    Attributes:
        params: The model's parameters, as a float32 pytree.
        labels: The class names, in the order of the logits. A model with a single logit for "x" has the
            labels ("not x", "x").
        input_shape: (height, width, channels) of one preprocessed image.
        multi_label: Whether each of several logits is a yes or no of its own, read through a sigmoid.
    """

    def __init__(
        self,
        network: Network,
        *,
        preprocessing: Preprocessing | None,
        labels: Sequence[str],
        multi_label: bool,
        write: Writer,
        own_record: Mapping[str, Any] | None = None,
    ) -> None:
        self._source: str | Path | None = None  # the name that `load_classifier` was given
        # The privacy record inside the model's own file. It is empty if `save` wrote that file without one.
        self._own_record = own_record
        self._network, self._preprocessing, self._write = network, preprocessing, write
        self.params, self.input_shape = network.params, network.input_shape
        self.multi_label = multi_label and len(labels) > 1
        self.labels = tuple(labels)
        if len(labels) == 1:  # one logit decides between its label and the opposite
            self.labels = (f"not {labels[0]}", *labels)

    def apply(self, params: PyTree, images: jax.Array | np.ndarray) -> jax.Array:
        """The logits [B, K] of preprocessed images [B, height, width, channels].

        It is a pure function of `params` and `images`, so it works under `jax.jit` and `jax.grad`.
        """
        return self._network.apply(params, images)

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """One image, prepared as the model prescribes, as float32[height, width, channels].

        Pass the image as `Image.open` returned it. A copy or a conversion has lost the tags that give a
        TIFF's bit depth and say whether zero is black or white.
        """
        return self._require_preprocessing()(image)

    def _require_preprocessing(self) -> Preprocessing:
        if self._preprocessing is None:
            raise ValueError(
                f"{self._source or 'the model'} has no preprocessor_config.json to say how images are "
                "prepared; give --mean and --std, or mean= and std= in Python"
            )
        return self._preprocessing

    def save(self, params: PyTree, directory: str | Path) -> None:
        """Writes `params` into a new or empty folder, in the format of the original.

        In a checkpoint, each tensor keeps its type unless that would round an adapted value. In an ONNX file,
        it always keeps its type.
        """
        with files.staged(Path(directory), may_be_empty_folder=True) as draft:
            self._fill(draft, params, {})

    def _fill(self, folder: Path, params: PyTree, privacy: Mapping[str, Any]) -> None:
        folder.mkdir()
        self._write(self._network.tensors(params), folder, privacy)
