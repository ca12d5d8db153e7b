"""The image files that Pillow opens."""

from typing import BinaryIO

from PIL import Image

from tta_jax._images.appearance import as_shown
from tta_jax._images.formats import salvage, tiff
from tta_jax.models._preprocessing import check_size

# Pillow picks a decoder by a file's content, and for some other formats it would start another program.
_ALLOWED_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP", "AVIF")


def read(file: BinaryIO) -> Image.Image:
    """Decodes the file as it is, and if that fails, once more without its metadata."""
    image: Image.Image | None = None
    try:
        image = Image.open(file, formats=_ALLOWED_FORMATS)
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
