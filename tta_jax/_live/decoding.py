"""An image that arrives in memory, as a model's input."""

import io
from typing import BinaryIO, Literal

import numpy as np
from PIL import Image

from tta_jax._images import file_types
from tta_jax._images.stored import StoredImage
from tta_jax.models._classifier import Classifier


class _Upload(StoredImage):
    """A file's bytes. It has no name, so it is read as a file without an extension is."""

    def __init__(self, content: bytes) -> None:
        self.name, self._content = "upload", content

    def is_file(self) -> bool:
        return True

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        return io.BytesIO(self._content)


def pixels(image: object, classifier: Classifier) -> np.ndarray | Exception:
    """The preprocessed pixels of a PIL image or of a file's bytes, or the error that prevented them."""
    if isinstance(image, bytes):
        return file_types.read(_Upload(image), classifier)
    if not isinstance(image, Image.Image):
        return ValueError(f"it is a {type(image).__name__}, not a PIL image or the bytes of a file")
    try:
        return classifier.preprocess(image)
    except Exception as error:  # Pillow decodes only now, and raises many types
        return error
