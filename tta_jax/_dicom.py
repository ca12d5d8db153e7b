"""A DICOM file's first frame as a viewer shows it (DICOM PS3.3, C.11). It needs the `dicom` extra."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from _dp_io import extras
from tta_jax.models._preprocessing import check_size

SUFFIXES = {".dcm", ".dicom"}


def require_extra() -> None:
    extras.load("pydicom.pixels", extra="dicom", needed_for="reading DICOM")


def read(path: Path) -> Image.Image:
    """Eight-bit pixels, scaled by this file's own settings and values alone."""
    import pydicom.pixels

    header = pydicom.dcmread(path, stop_before_pixels=True)
    if "Rows" not in header:
        raise ValueError("this DICOM file holds no image")
    for element in [element for element in header if element.is_empty]:  # scanners leave blanks
        del header[element.tag]
    check_size(header.Rows, header.Columns)
    stored = pydicom.pixels.pixel_array(path, index=0)  # colours come as RGB
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, header)
        levels = colours / np.iinfo(colours.dtype).max
    elif stored.ndim == 3:
        levels = stored / (2**header.BitsStored - 1)
    else:
        levels = _grey_levels(stored, header)
    if header.PhotometricInterpretation == "MONOCHROME1":  # its lowest value is white
        levels = 1 - levels
    return Image.fromarray(np.round(255 * levels).astype(np.uint8))


def _grey_levels(stored: np.ndarray, header: Any) -> np.ndarray:
    """From 0 to 1 over the file's window, or else over eight bits, or else over the image's own range."""
    from pydicom import pixels

    values = pixels.apply_modality_lut(stored, header)
    if header.get("WindowWidth"):
        values = pixels.apply_windowing(values, header)
        low, high = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
    elif header.BitsStored == 8 and stored.dtype == np.uint8 and np.array_equal(values, stored):
        low, high = 0, 255
    else:
        low, high = float(values.min()), float(values.max())
    levels = (values.astype(np.float64) - low) / ((high - low) or 1)
    if not np.isfinite(levels).all():
        raise ValueError("its pixels are not finite")
    return levels
