"""Which files are images, by their names alone, and which reader opens each.

To add a file type, write a module in `formats/` with `read(file) -> PIL.Image.Image`, and list its suffixes
in `READERS`. For a type that Pillow opens, list `pillow.read` and allow the format in `formats/pillow.py`.
"""

import collections
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from _dp_io import extras, messages
from tta_jax._images.formats import dicom, pillow
from tta_jax._images.stored import StoredImage
from tta_jax.models._classifier import Classifier

READERS: dict[str, Callable[[BinaryIO], Image.Image]] = {
    **dict.fromkeys((".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".webp"), pillow.read),
    **dict.fromkeys((".jfif", ".jpeg", ".jpg", ".tif", ".tiff"), pillow.read),
    **dict.fromkeys((".dcm", ".dicom"), dicom.read),
}
# Files without an extension that are known to be no images.
_NOT_IMAGES = frozenset(
    {"dicomdir", "dirfile", "lockfile", "version", "icon\r", "_success", "makefile", "dockerfile"}
    | {"readme", "license", "licence", "copying", "notice", "authors", "changelog", "citation", "manifest"}
    | {"checksums", "md5sums", "sha1sums", "sha256sums", "sha512sums"}
)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))\Z", re.IGNORECASE)


def suffix(name: str) -> str:
    """The extension in lower case. An archive's is whole, and the digits that end a DICOM UID are none."""
    stem, dot, last = name.rpartition("/")[2].lower().rpartition(".")
    if not stem or not last or last.isdecimal():
        return ""
    return f".tar.{last}" if stem.endswith(".tar") and dot + last not in READERS else dot + last


def is_hidden(name: str) -> bool:
    """Whether a file or folder is passed over in silence."""
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    """Whether a file in a folder or archive is a record. One with no extension may be DICOM, so it is."""
    if extension := suffix(name):
        return extension in READERS
    return name.rpartition("/")[2].lower().removesuffix(".") not in _NOT_IMAGES


def is_archive(name: str) -> bool:
    return _ARCHIVE_SUFFIX.search(name) is not None


def archive_stem(name: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", name)


def report_left_out(source: Path, images: int, others: collections.Counter[str], *, of_archives: str) -> None:
    """Warns of the `others`, which are counted by extension, and raises if there are no images."""
    advice = f". {of_archives}" if any(map(is_archive, others)) else ""
    if not images:
        raise ValueError(f"{source} holds no images ({', '.join(sorted(READERS))} or no extension){advice}")
    if others:
        kinds = ", ".join(f"{kind or 'no extension'}: {count}" for kind, count in others.most_common(5))
        messages.warn(f"files in {source} that are not named as images are left out ({kinds}){advice}")


def require_extras(names: Iterable[str]) -> None:
    """Raises if the extension of one of these files calls for an optional dependency that is missing."""
    if any(READERS.get(suffix(name)) is dicom.read for name in names):
        _require_dicom()


def _require_dicom() -> None:
    extras.load("pydicom.pixels", extra="dicom", needed_for="reading DICOM")


def _read_by_content(file: BinaryIO) -> Image.Image:
    if not dicom.starts(file):
        return pillow.read(file)
    _require_dicom()
    return dicom.read(file)


def read(path: StoredImage | Path, classifier: Classifier) -> np.ndarray | Exception:
    """The preprocessed pixels, or the error that prevented them. Several threads call it at once."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("it does not exist or is not a file")
        with path.open("rb") as file:
            return classifier.preprocess(READERS.get(suffix(path.name), _read_by_content)(file))
    except UnidentifiedImageError:
        return ValueError("it is not an image in a supported format")
    except Exception as error:  # decoders raise many types, and one bad record must not end a private run
        return error
