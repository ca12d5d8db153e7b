"""From one file to a model's input."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from tta_jax._images.appearance import as_shown
from tta_jax._images.formats import dicom as dicom_format
from tta_jax._images.formats import salvage, tiff
from tta_jax.models._classifier import Classifier
from tta_jax.models._preprocessing import check_size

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
SUFFIXES = dicom_format.SUFFIXES.union(*_FORMATS.values())


def read(path: Path, classifier: Classifier) -> np.ndarray | Exception:
    """The preprocessed pixels, or why there are none. Several threads call it at once."""
    dicom = path.suffix.lower() in dicom_format.SUFFIXES
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("it does not exist or is not a file")
        with path.open("rb") as file:
            return classifier.preprocess(dicom_format.read(file) if dicom else _photo(file))
    except UnidentifiedImageError:
        return ValueError("it is not an image in a supported format")
    except Exception as error:  # decoders raise many types, and one bad record must not end a private run
        return error


def _photo(file: BinaryIO) -> Image.Image:
    """Decodes the file as it is, and if that fails, once more without its metadata."""
    image: Image.Image | None = None
    try:
        # Pillow goes by content, and for some other formats it would start another program.
        image = Image.open(file, formats=tuple(_FORMATS))
        check_size(image.height, image.width)
        if tiff.lost_tags(image):
            raise ValueError("its TIFF tags are damaged")
        return as_shown(image)
    except Image.DecompressionBombError:
        raise
    except Exception:
        if image is not None:
            check_size(image.height, image.width)  # a file over the limit is not read into memory
        image = salvage.reopen(file)
        if image is None:
            raise
    check_size(image.height, image.width)
    return as_shown(image)
