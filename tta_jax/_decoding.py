"""From one file to a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from tta_jax import _dicom
from tta_jax.models._classifier import Classifier

_FORMATS = {
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "JPEG": (".jfif", ".jpeg", ".jpg"),
    "PNG": (".png",),
    "PPM": (".pgm", ".ppm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
}
SUFFIXES = _dicom.SUFFIXES.union(*_FORMATS.values())


def read(path: Path, classifier: Classifier) -> np.ndarray | Exception:
    """The preprocessed pixels, or why there are none. Several threads call it at once."""
    dicom = path.suffix.lower() in _dicom.SUFFIXES
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("it does not exist or is not a file")
        # Pillow goes by content, and for some other formats it would start another program.
        # Given a path, it maps an uncompressed TIFF into memory, and then turns it wrongly.
        with (
            path.open("rb") as file,
            _dicom.read(path) if dicom else Image.open(file, formats=tuple(_FORMATS)) as image,
        ):
            return classifier.preprocess(image)
    except UnidentifiedImageError:
        return ValueError("it is not an image in a supported format")
    except Exception as error:  # decoders raise many types, and one bad record must not end a private run
        return error
