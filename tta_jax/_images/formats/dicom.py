"""A DICOM file's first frame as a viewer shows it. Only reading one needs the `dicom` extra."""

from typing import BinaryIO

import numpy as np
from PIL import Image

from _dp_io import extras
from tta_jax._images.formats import dicom_display, dicom_file


def require_extra() -> None:
    extras.load("pydicom.pixels", extra="dicom", needed_for="reading DICOM")


def read(file: BinaryIO) -> Image.Image:
    """Eight-bit pixels, scaled by this file's own settings and values alone."""
    header, stored = dicom_file.first_frame(file)
    return Image.fromarray(np.round(255 * dicom_display.levels(stored, header)).astype(np.uint8))
