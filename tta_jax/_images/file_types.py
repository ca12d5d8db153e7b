"""Which files are images, and which reader opens each.

To add a file type, write a module in `formats/` with `read(file) -> PIL.Image.Image`, and list its suffixes
in `READERS`. For a type that Pillow opens, list `pillow.read` and allow the format in `formats/pillow.py`.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from _dp_io import extras
from tta_jax._images.formats import dicom, pillow
from tta_jax.models._classifier import Classifier

READERS: dict[str, Callable[[BinaryIO], Image.Image]] = {
    **dict.fromkeys((".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".webp"), pillow.read),
    **dict.fromkeys((".jfif", ".jpeg", ".jpg", ".tif", ".tiff"), pillow.read),
    **dict.fromkeys((".dcm", ".dicom"), dicom.read),
}


def require_extras(paths: Iterable[Path]) -> None:
    """Raises if one of these files needs an optional dependency that is missing."""
    if any(READERS[path.suffix.lower()] is dicom.read for path in paths):
        extras.load("pydicom.pixels", extra="dicom", needed_for="reading DICOM")


def read(path: Path, classifier: Classifier) -> np.ndarray | Exception:
    """The preprocessed pixels, or the error that prevented them. Several threads call it at once."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("it does not exist or is not a file")
        with path.open("rb") as file:
            return classifier.preprocess(READERS[path.suffix.lower()](file))
    except UnidentifiedImageError:
        return ValueError("it is not an image in a supported format")
    except Exception as error:  # decoders raise many types, and one bad record must not end a private run
        return error
