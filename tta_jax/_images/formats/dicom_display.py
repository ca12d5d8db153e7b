"""From a DICOM frame's stored values to what a viewer shows (DICOM PS3.3, C.7.6.3 and C.11).

pydicom computes windows and expands segmented palettes. Tables are indexed here, because its functions
wrap the index of an eight-bit table at 256 and read a big-endian palette in the wrong byte order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pydicom import Dataset


def levels(stored: np.ndarray, header: Dataset) -> np.ndarray:
    """The first frame's brightness from 0 to 1, as grey, RGB or RGBA."""
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return _look_up(stored, _palette(header), header.RedPaletteColorLookupTableDescriptor[1])
    if stored.ndim == 3:
        return stored / (2**header.BitsStored - 1)
    padding = _padding(stored, header)
    grey = _grey(stored, padding, header)
    # A radiograph states one inversion in both of these ways.
    if header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE":
        grey = 1 - grey
    grey[padding] = 0
    if not np.isfinite(grey).all():
        raise ValueError("its pixels are not finite")
    return grey


def _grey(stored: np.ndarray, padding: np.ndarray, header: Dataset) -> np.ndarray:
    """Through the window, or else the VOI table, or else over eight bits or the image's own range."""
    modality = _frame_settings(header, "PixelValueTransformationSequence")
    slope, intercept = modality.get("RescaleSlope") or 1, modality.get("RescaleIntercept") or 0
    if modality.get("ModalityLUTSequence"):
        table = modality.ModalityLUTSequence[0]
        entries = _entries(table.LUTData, table.LUTDescriptor, header)
        values = _look_up(stored, entries, table.LUTDescriptor[1])
    else:
        values = stored.astype(np.float64) * slope + intercept

    voi = _frame_settings(header, "FrameVOILUTSequence")
    centre, width = _first(voi.get("WindowCenter")), _first(voi.get("WindowWidth"))
    if centre is not None and width is not None and width > 0:
        return _windowed(values, centre, width, voi.get("VOILUTFunction") or "LINEAR")
    if voi.get("VOILUTSequence") and "LUTData" in (table := voi.VOILUTSequence[0]):
        _, first, bits = table.LUTDescriptor
        if intercept < 0:  # the first input is then signed, which a file with implicit VR cannot say
            first = np.array(first).astype(np.int16)
        entries = _entries(table.LUTData, table.LUTDescriptor, header)
        return _look_up(values, entries / (2 ** max(bits, int(entries.max()).bit_length()) - 1), first)
    if stored.dtype == np.uint8 and header.BitsStored == 8 and np.array_equal(values, stored):
        return values / 255
    shown = values if padding.all() else values[~padding]
    return (values - shown.min()) / (np.ptp(shown) or 1)


def _frame_settings(header: Dataset, group: str) -> Dataset:
    """The first frame's own functional group, or else the shared one, or else the top level."""
    for keyword in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (frames := header.get(keyword)) and (items := frames[0].get(group)):
            return items[0]
    return header


def _first(value: Any) -> float | None:
    """An element's first number, or None if it is absent or blank."""
    value = value[0] if isinstance(value, Sequence) and not isinstance(value, str) else value
    return None if value is None or value == "" else float(value)


def _windowed(values: np.ndarray, centre: float, width: float, function: str) -> np.ndarray:
    from pydicom import Dataset, pixels

    window = Dataset()
    window.WindowCenter, window.WindowWidth = centre, width
    # LINEAR is defined for widths from 1. Maps of small quantities have narrower ones.
    window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and width < 1 else function
    # pydicom's output spans the stored range, which for one unsigned bit is 0 to 1.
    window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 1, 0
    with np.errstate(over="ignore"):  # far below a sigmoid's centre, where the result is 0
        return pixels.apply_windowing(values, window)


def _padding(stored: np.ndarray, header: Dataset) -> np.ndarray:
    """Where the frame holds filler, such as the corners outside a CT scanner's field of view."""
    prefix = {"f": "Float", "d": "DoubleFloat"}.get(stored.dtype.char, "")
    value, limit = (header.get(f"{prefix}PixelPadding{part}") for part in ("Value", "RangeLimit"))
    if value is None:
        return np.zeros(stored.shape, bool)
    if np.isnan(value):
        return np.isnan(stored)
    ends = np.array([value, value if limit is None else limit])
    if not prefix:  # scanners write -2000 as the unsigned 63536 too
        ends = ends.astype(np.int16 if header.PixelRepresentation else np.uint16)
    return (ends.min() <= stored) & (stored <= ends.max())


def _palette(header: Dataset) -> np.ndarray:
    """[entries, 3 or 4], from 0 to 1."""
    from pydicom import pixels

    descriptor = header.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in header:
        tables = [
            header.get(f"{name}PaletteColorLookupTableData") for name in ("Red", "Green", "Blue", "Alpha")
        ]
        entries = np.stack([_entries(table, descriptor, header) for table in tables if table], axis=-1)
    else:
        segments = header.group_dataset(0x0028)  # pydicom refuses a header that has PixelPresentation COLOR
        entries = pixels.apply_color_lut(descriptor[1] + np.arange(descriptor[0] or 2**16), segments)
    # Eight-bit colours are also stored in 16 bits, in either byte and under either declared depth.
    colours, alpha = entries[:, :3], entries[:, 3:]
    return np.hstack([part / (255 if (part < 256).all() else 65535) for part in (colours, alpha)])


def _entries(data: bytes | int | Sequence[int], descriptor: Sequence[int], header: Dataset) -> np.ndarray:
    """A table's entries. Its length says whether each takes one byte or two."""
    count = descriptor[0] or 2**16
    if isinstance(data, bytes):
        _, little_endian = header.original_encoding
        words = np.frombuffer(data, "<u2" if little_endian else ">u2").astype("<u2")
    else:
        words = np.array(data, ndmin=1).astype("<u2")
    if len(words) < count and len(words) != (count + 1) // 2:
        raise ValueError("one of its lookup tables is shorter than its header says")
    return (words if len(words) >= count else words.view(np.uint8))[:count].astype(np.float64)


def _look_up(values: np.ndarray, entries: np.ndarray, first: int) -> np.ndarray:
    """`first` maps to entry 0, and values beyond the table map to its ends."""
    return entries[np.clip(np.rint(values - np.float64(first)), 0, len(entries) - 1).astype(np.intp)]
