"""Images as cameras, editors and scanners save them, against the plain PNG that shows the same."""

import io
import json
import os
import shutil
import struct
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tta_jax
from tta_jax._cli import main
from tta_jax._images import class_folders, file_types

COLOUR = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = COLOUR[..., 0].copy()
GREY[0, :2] = 0, 255
DIM = GREY // 4 + 60  # stretching it to its own range would show
WIDE = GREY.astype(np.int32)
IMAGES = Path(__file__).parent / "data"
PYDICOM_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


@pytest.fixture
def shows(classifier):
    def check(path, pixels):
        found = file_types.read(path, classifier)
        assert isinstance(found, np.ndarray), found
        np.testing.assert_array_equal(found, classifier.preprocess(Image.fromarray(pixels).convert("RGB")))

    return check


def dicom(path, pixels, bits=16, kind="MONOCHROME2", syntax=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, kind, bits)
    if syntax:
        dataset.compress(syntax)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "RGB") for name in ("a.bmp", "a.ppm", "a.TIFF", "a.webp")),
        *((name, "RGBA") for name in ("a.png", "a.tif", "a.webp")),
        ("a.tif", "CMYK"),
        *((name, "L") for name in ("a.png", "a.pgm", "a.gif")),
        ("a.png", "LA"),
        ("a.png", "P"),
    ],
)
def test_every_format_and_mode(shows, tmp_path, name, mode):
    pixels = GREY if mode in ("L", "LA", "P") else COLOUR
    Image.fromarray(pixels).convert(mode).save(tmp_path / name, lossless=True)
    shows(tmp_path / name, pixels)


@pytest.mark.parametrize(("name", "mode"), [("a.JPG", "RGB"), ("a.jpg", "CMYK"), ("a.avif", "RGB")])
def test_lossy_formats_keep_their_colour(classifier, tmp_path, name, mode):
    image = Image.new("RGB", (20, 12), (200, 40, 90))
    image.convert(mode).save(tmp_path / name, quality=95)
    found = file_types.read(tmp_path / name, classifier)
    np.testing.assert_allclose(found, classifier.preprocess(image), atol=0.03)


@pytest.mark.parametrize(("name", "order"), [("a.png", "<"), ("a.tif", "<"), ("a.tif", ">"), ("a.pgm", "<")])
def test_sixteen_bits_are_scaled_by_their_full_range(shows, tmp_path, name, order):
    Image.fromarray((DIM * np.uint16(257)).astype(f"{order}u2")).save(tmp_path / name)
    shows(tmp_path / name, DIM)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, COLOUR[:, ::-1]), (3, COLOUR[::-1, ::-1]), (6, np.rot90(COLOUR))]
)
def test_exif_rotation(shows, tmp_path, name, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / name, exif=exif, lossless=True)
    shows(tmp_path / name, COLOUR)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_exif_rotation_of_an_uncompressed_tiff(shows, tmp_path, mode):
    Image.fromarray(np.rot90(GREY)).convert(mode).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    shows(tmp_path / "a.tif", GREY)


def test_blank_dicom_elements_count_as_absent(shows, tmp_path):
    shows(dicom(tmp_path / "a.dcm", DIM, bits=8, RescaleSlope=None, RescaleIntercept=None), DIM)


def test_what_is_transparent_is_white(shows, tmp_path):
    Image.fromarray(np.dstack([0 * COLOUR, GREY])).save(tmp_path / "ink.png")
    shows(tmp_path / "ink.png", 255 - GREY)
    Image.fromarray(GREY // 128).convert("P").save(tmp_path / "keyed.png", transparency=0)
    shows(tmp_path / "keyed.png", np.where(GREY < 128, 255, 1).astype(np.uint8))


CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1024, "WindowCenter": [40, 900], "WindowWidth": [256, 50]}
LUT = {
    f"{colour}PaletteColorLookupTable{part}": value
    for colour in ("Red", "Green", "Blue")
    for part, value in (
        ("Descriptor", [256, 0, 16]),
        ("Data", (257 * np.arange(255, -1, -1)).astype("<u2").tobytes()),
    )
}


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (DIM, {"bits": 8}, DIM),
        (255 - DIM, {"bits": 8, "kind": "MONOCHROME1"}, DIM),
        ((16 * WIDE).astype("u2"), {"bits": 12}, GREY),
        ((16 * WIDE).astype("u2"), {"bits": 12, "syntax": pydicom.uid.RLELossless, "WindowWidth": 0}, GREY),
        ((4095 - 16 * WIDE).astype("u2"), {"bits": 12, "kind": "MONOCHROME1"}, GREY),
        ((250 * WIDE - 32000).astype("i2"), {}, GREY),
        ((-WIDE).astype("i2"), {"RescaleSlope": -2, "RescaleIntercept": 7}, GREY),
        # The first window spans -88 to 167.
        (2 * (DIM.astype("u2") + 1024 - 88), CT, DIM),
        (2 * (DIM.astype("u2") + 1024 - 88), CT | {"kind": "MONOCHROME1"}, 255 - DIM),
        ((6 * WIDE + 1024).astype("u2"), CT, np.clip(3 * WIDE - 424, 0, 255).astype("u1")),
        (np.full((4, 4), 9, "u2"), {}, np.zeros((4, 4), "u1")),
        (COLOUR, {"bits": 8, "kind": "RGB"}, COLOUR),
        (DIM, {"bits": 8, "kind": "PALETTE COLOR", **LUT}, 255 - DIM),
        (np.stack([DIM, GREY]), {"bits": 8}, DIM),
    ],
)
def test_dicom(shows, tmp_path, stored, options, expected):
    shows(dicom(tmp_path / "a.DCM", stored, **options), expected)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *(
            (f"ct_{kind}.dcm", [0, 38, 102, 128, 166, 230, 255, 255])
            for kind in ("classic", "enhanced", "deflated")
        ),
        ("ct_padded.dcm", [0, 0, 51, 102, 153, 204, 255, 0]),
        *((f"ramp_{kind}.tif", [0, 36, 73, 109, 146, 182, 219, 255]) for kind in ("12_bit", "white_is_zero")),
    ],
)
def test_stored_scans_and_ramps(shows, name, row):
    shows(IMAGES / name, np.tile(np.uint8(row), (8, 1)))


@pytest.mark.parametrize("kind", ["12_bit", "white_is_zero"])
def test_preprocess_reads_a_deep_tiff_that_the_user_opened(classifier, kind):
    ramp = Image.fromarray(np.tile(np.uint8([0, 36, 73, 109, 146, 182, 219, 255]), (8, 1)))
    with Image.open(IMAGES / f"ramp_{kind}.tif") as image:
        for _ in range(2):  # before and after Pillow has decoded it
            np.testing.assert_array_equal(classifier.preprocess(image), classifier.preprocess(ramp))


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257], ids=["8 bits", "16 bits"])
def test_preprocess_turns_a_tiff_that_the_user_opened_by_its_path(classifier, tmp_path, pixels):
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "a.tif", tiffinfo={274: 6})
    with Image.open(tmp_path / "a.tif") as image:
        found = classifier.preprocess(image)
        assert image.filename == str(tmp_path / "a.tif")
    np.testing.assert_array_equal(found, classifier.preprocess(Image.fromarray(GREY)))


def item(**tags):
    """A sequence of one item."""
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def table(entries, first, bits, dtype="<u2"):
    return item(
        LUTDescriptor=[len(entries), first, bits], LUTData=np.asarray(entries).astype(dtype).tobytes()
    )


def window(centre, width, **tags):
    return {"WindowCenter": centre, "WindowWidth": width, **tags}


def groups(intercept, centre):
    return {
        "PixelValueTransformationSequence": item(RescaleSlope=1, RescaleIntercept=intercept),
        "FrameVOILUTSequence": item(**window(centre, 256)),
    }


STEPS = [0, 100, 200, 300, 400]
SQUARES = np.arange(401) ** 2 / 400**2  # at STEPS: 0, 16, 64, 143 and 255 of 255
RISING, FALLING, CURVED = [0, 64, 128, 191, 255], [255, 191, 128, 64, 0], [0, 16, 64, 143, 255]
LINEAR = window(200.5, 401)
# The expected levels are worked out from the formulas of PS3.3, C.11.
DISPLAY_RULES = {
    "shared groups": (
        STEPS,
        {"SharedFunctionalGroupsSequence": item(**groups(-100, 128))},
        [0, 0, 100, 200, 255],
    ),
    "the first frame's groups come first": (
        STEPS,
        {
            "PerFrameFunctionalGroupsSequence": item(**groups(-100, 128)) + item(**groups(5, 5)),
            "SharedFunctionalGroupsSequence": item(**groups(7, 7)),
            **window(9, 9),
        },
        [0, 0, 100, 200, 255],
    ),
    "one group for the frame and one shared": (
        STEPS,
        {
            "PerFrameFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**window(128, 256))),
            "SharedFunctionalGroupsSequence": item(**groups(-100, 7)),
        },
        [0, 0, 100, 200, 255],
    ),
    "INVERSE": (STEPS, {"PresentationLUTShape": "INVERSE"}, FALLING),
    "INVERSE with a window": (STEPS, {"PresentationLUTShape": "INVERSE", **LINEAR}, FALLING),
    "MONOCHROME1 is inverted once": (
        STEPS,
        {"PresentationLUTShape": "INVERSE", "kind": "MONOCHROME1"},
        FALLING,
    ),
    "a narrow window": (STEPS, window(0.25, 0.5, RescaleSlope=0.00125, RescaleIntercept=0), RISING),
    "LINEAR_EXACT": ([0, 1, 2, 3, 4], window(2, 4, VOILUTFunction="LINEAR_EXACT"), RISING),
    "SIGMOID": (STEPS, window(200, 400, VOILUTFunction="SIGMOID"), [30, 69, 128, 186, 225]),
    "a width without a centre": (STEPS, {"WindowWidth": 10}, RISING),
    "an intercept without a slope": (STEPS, window(0.5, 401, RescaleIntercept=-200), RISING),
    "a VOI table": (STEPS, {"VOILUTSequence": table(np.rint(4095 * SQUARES), 0, 12)}, CURVED),
    "a long VOI table of bytes": (
        STEPS,
        {"VOILUTSequence": table(np.rint(255 * SQUARES), 0, 8, "u1")},
        CURVED,
    ),
    "a VOI table in a group": (
        STEPS,
        {
            "SharedFunctionalGroupsSequence": item(
                FrameVOILUTSequence=item(VOILUTSequence=table([0, 51], 100, 8))
            )
        },
        [0, 0, 51, 51, 51],
    ),
    "a VOI table from a negative value": (
        STEPS,
        {
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
            "VOILUTSequence": table(65535 * SQUARES, 2**16 - 1024, 16),
        },
        CURVED,
    ),
    "a modality table": (STEPS, {"ModalityLUTSequence": table(400 * SQUARES, 0, 16), **LINEAR}, CURVED),
    "a range of padding": (
        [900, 10, 20, 60, 1000],
        {"PixelPaddingValue": 1000, "PixelPaddingRangeLimit": 900},
        [0, 0, 51, 255, 0],
    ),
    "padding is black in a window": (
        [0, 100, 200, 400, 4095],
        {"PixelPaddingValue": 4095, **LINEAR},
        [0, 64, 128, 255, 0],
    ),
    "padding is black when inverted": (
        [0, 10, 20, 60, 0],
        {"PixelPaddingValue": 0, "kind": "MONOCHROME1"},
        [0, 255, 204, 0, 0],
    ),
    "nothing but padding": ([7] * 5, {"PixelPaddingValue": 7}, [0] * 5),
}


@pytest.mark.parametrize("rule", DISPLAY_RULES)
def test_dicom_display_rules(shows, tmp_path, rule):
    stored, tags, expected = DISPLAY_RULES[rule]
    path = dicom(tmp_path / "a.dcm", np.uint16([stored]), **tags)
    shows(path, np.uint8([expected]))
    implicit = {"TransferSyntaxUID": pydicom.uid.ImplicitVRLittleEndian}
    shows(rewritten(path, lambda dataset: dataset.file_meta.update(implicit)), np.uint8([expected]))


def rewritten(path, change, **options):
    dataset = pydicom.dcmread(path)
    change(dataset)
    pydicom.dcmwrite(path, dataset, **options)
    return path


def test_signed_padding_that_is_written_as_unsigned(shows, tmp_path):
    path = dicom(tmp_path / "a.dcm", np.int16([[-2000, -10, 0, 40]]))
    rewritten(path, lambda dataset: dataset.add_new("PixelPaddingValue", "US", 63536))
    shows(path, np.uint8([[0, 0, 51, 255]]))


@pytest.mark.parametrize(("tags", "expected"), [(window(0.25, 0.5), [0, 51, 102, 0]), ({}, [0, 128, 255, 0])])
def test_floating_point_dicom(shows, tmp_path, tags, expected):
    def to_float(dataset):
        del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
        dataset.BitsAllocated, dataset.FloatPixelData = 32, np.float32([0, 0.1, 0.2, -9]).tobytes()
        dataset.FloatPixelPaddingValue = -9.0

    shows(
        rewritten(dicom(tmp_path / "a.dcm", np.zeros((1, 4), "u2"), **tags), to_float), np.uint8([expected])
    )


def palette(descriptor, tables, segmented=""):
    tags = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour, entries in zip(("Red", "Green", "Blue"), tables, strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = descriptor
        tags[f"{segmented}{colour}PaletteColorLookupTableData"] = entries.tobytes()
    return tags


@pytest.mark.parametrize(
    ("bits", "dtype", "scale"),
    [(8, "u1", 1), (8, "<u2", 1), (16, "<u2", 1), (8, "<u2", 257), (16, "<u2", 257)],
)
def test_dicom_palettes_of_every_width(shows, tmp_path, bits, dtype, scale):
    entries = np.resize(COLOUR, (300, 3))  # more than a byte can index
    tags = palette([300, 10, bits], (entries.astype(dtype) * scale).T)
    shows(
        dicom(tmp_path / "a.dcm", np.uint16([[0, 10, 11, 290, 999]]), **tags),
        entries[None, [0, 0, 1, 280, 299]],
    )


def test_a_segmented_palette(shows, tmp_path):
    # One listed entry, and then five on a line to the last.
    lines = [np.array([0, 1, first, 1, 5, last], "<u2") for first, last in ((0, 65535), (65535, 0), (0, 0))]
    tags = palette([6, 0, 16], lines, "Segmented")
    path = dicom(tmp_path / "a.dcm", np.uint8([[0, 1, 5]]), 8, PixelPresentation="COLOR", **tags)
    shows(path, np.uint8([[[0, 255, 0], [51, 204, 0], [255, 0, 0]]]))


def test_a_big_endian_palette(shows, tmp_path):
    tags = palette([2, 0, 16], [np.array([0x3300, 0x6600], ">u2")] * 3)

    def to_big_endian(dataset):
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRBigEndian
        dataset.update(tags | {"PixelData": b"\0\0\0\1"})
        list(dataset)  # parses each element, so that it is written in the new order

    path = dicom(tmp_path / "a.dcm", np.uint16([[0, 1]]), kind="PALETTE COLOR")
    shows(rewritten(path, to_big_endian), np.uint8([[51, 102]]))


@pytest.mark.parametrize("keep_meta", [True, False])
def test_dicom_without_a_preamble(shows, tmp_path, keep_meta):
    content = dicom(tmp_path / "a.dcm", DIM, 8).read_bytes()
    meta_length = 12 + struct.unpack_from("<I", content, 140)[0]
    (tmp_path / "a.dcm").write_bytes(content[132 if keep_meta else 132 + meta_length :])
    shows(tmp_path / "a.dcm", DIM)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("MR_small_bigendian.dcm", "MR_small.dcm"),
        ("MR_small_jp2klossless.dcm", "MR_small.dcm"),
        ("SC_rgb_small_odd_big_endian.dcm", "SC_rgb_small_odd.dcm"),
        ("badVR.dcm", "rtdose.dcm"),
    ],
)
def test_pydicoms_samples_match_their_plain_twins(classifier, name, twin):
    found, expected = (file_types.read(PYDICOM_SAMPLES / file, classifier) for file in (name, twin))
    assert isinstance(found, np.ndarray), found
    np.testing.assert_array_equal(found, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["image_dfl.dcm", "SC_rgb_jpeg.dcm", "SC_ybr_full_422_uncompressed.dcm"])
def test_pydicoms_eight_bit_samples_match_its_whole_file_reader(shows, name):
    shows(PYDICOM_SAMPLES / name, pydicom.dcmread(PYDICOM_SAMPLES / name).pixel_array)


def deflate(dataset):
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian


def test_a_deflated_file_is_inflated_only_as_far_as_it_is_needed(classifier, shows, monkeypatch, tmp_path):
    monkeypatch.setattr("tta_jax._images.formats.dicom.MAX_DEFLATED_HEADER", 1000)
    frames = np.zeros((4000, 48, 40), np.uint8)  # the first alone is longer than that
    frames[0] = np.tile(DIM, (4, 2))
    long = rewritten(dicom(tmp_path / "long.dcm", frames, 8), deflate)
    large = rewritten(dicom(tmp_path / "large.dcm", frames, 8, Rows=60_000, Columns=60_000), deflate)
    wordy = rewritten(dicom(tmp_path / "wordy.dcm", DIM, 8, ICCProfile=frames.tobytes()), deflate)
    shows(long, frames[0])
    tracemalloc.start()
    found = [file_types.read(path, classifier) for path in (long, large, wordy)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 10
    assert "over the limit of 120,000,000 pixels" in str(found[1])
    assert "header is over the limit of 1,000 bytes" in str(found[2])


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Rows": 13, "DataSetTrailingPadding": bytes(500)}, "shorter than its header says"),
        ({"PhotometricInterpretation": "YBR_PARTIAL_420"}, "export it as RGB"),
        ({"Rows": None}, "holds no image"),
    ],
)
def test_dicom_that_would_be_misread_is_refused(classifier, tmp_path, tags, cause):
    assert cause in str(file_types.read(dicom(tmp_path / "a.dcm", COLOUR, 8, "RGB", **tags), classifier))


def directory(order, entries):
    """A TIFF header and directory, from {tag: (type, count, format, *values)}. Data starts at byte 512."""
    content = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    for tag, (kind, count, form, *values) in sorted(entries.items()):
        content += struct.pack(f"{order}HHI4s", tag, kind, count, struct.pack(order + form, *values))
    return content.ljust(512, b"\0")


def short(value):
    return 3, 1, "H", value


def tiff(path, data, bits, order="<", compressed=False, tags=(), shape=GREY.shape):
    """One strip of grey, by TIFF 6.0. Pillow cannot write most of these."""
    data = zlib.compress(data) if compressed else data
    numbers = {
        256: shape[1],
        257: shape[0],
        258: bits,
        259: 8 if compressed else 1,
        262: 1,
        273: 512,
        279: len(data),
    }
    path.write_bytes(
        directory(order, {tag: short(value) for tag, value in numbers.items()} | dict(tags)) + data
    )
    return path


def packed(levels, bits, order):
    values = np.rint(levels / 255 * (2**bits - 1)).astype(int)
    if bits == 16:
        return values.astype(f"{order}u2").tobytes()
    stream = values[..., None] >> np.arange(bits)[::-1] & 1
    return np.packbits(stream.reshape(len(levels), -1), axis=1).tobytes()  # each row starts on a byte


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_deep_tiff_keeps_its_depth_polarity_and_orientation(
    shows, tmp_path, bits, order, white_is_zero, compressed
):
    stored = np.rot90(255 - DIM[1:] if white_is_zero else DIM[1:])
    # MaxSampleValue is a statistic, and must not stretch the image.
    tags = {262: short(0 if white_is_zero else 1), 274: short(6), 281: short(2 ** (bits - 1))}
    shows(
        tiff(tmp_path / "a.tif", packed(stored, bits, order), bits, order, compressed, tags, stored.shape),
        DIM[1:],
    )


@pytest.mark.parametrize("order", "<>")
def test_deep_colour_tiffs(shows, tmp_path, order):
    rgb = {262: short(2), 277: short(3)}
    shows(tiff(tmp_path / "a.tif", packed(COLOUR, 12, order), 12, order, tags=rgb), COLOUR)
    planes, size = packed(np.moveaxis(COLOUR, -1, 0), 16, order), 2 * GREY.size
    strips = struct.pack(f"{order}6H", *(524 + size * np.arange(3)), size, size, size)
    tags = rgb | {273: (3, 3, "I", 512), 279: (3, 3, "I", 518), 284: short(2)}
    shows(tiff(tmp_path / "a.tif", strips + planes, 16, order, tags=tags), COLOUR)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", ">i4", "<f4", ">f4"])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_signed_or_floating_point_tiff_needs_a_declared_range(
    classifier, shows, tmp_path, dtype, compressed
):
    values = (DIM.astype(int) - 128).astype(dtype)
    stored = values.tobytes(), 8 * values.itemsize, ">" if ">" in dtype else "<", compressed
    tags = {339: short(3 if "f" in dtype else 2)}
    assert "no standard range" in str(file_types.read(tiff(tmp_path / "a.tif", *stored, tags), classifier))
    shows(tiff(tmp_path / "a.tif", *stored, tags | {340: (8, 1, "h", -128), 341: (8, 1, "h", 127)}), DIM)


def test_a_pgm_is_scaled_by_its_maxval(shows, tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 20 12 1020 " + (DIM.astype(int) * 4).astype(">u2").tobytes())
    shows(tmp_path / "a.pgm", DIM)


def chunk(name, data, damaged=False):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data) ^ damaged)


@pytest.mark.parametrize("pixels", [GREY, COLOUR])
def test_the_transparent_value_of_a_deep_png_is_white(shows, tmp_path, pixels):
    deep = (pixels.astype(int) * 256 + 128).astype(">u2")  # its two bytes differ
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBB3x", 20, 12, 16, 2 if pixels.ndim == 3 else 0))
        + chunk(b"tRNS", deep[3, 3:4].tobytes())
        + chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in deep)))
        + chunk(b"IEND", b"")
    )
    expected = pixels.copy()
    expected[(pixels == pixels[3, 3]).reshape(12, 20, -1).all(-1)] = 255
    shows(tmp_path / "a.png", expected)


SIDEWAYS = np.rot90(COLOUR)
TURN = {274: short(6)}
XMP_TURN = b'<rdf:Description tiff:Orientation="6"/>'
DAMAGED_TAGS = {
    "a resolution as text": {282: (2, 3, "3s", b"72"), 283: (2, 3, "3s", b"72"), 296: short(3)},
    "a resolution as one byte": {282: (7, 1, "B", 72), 296: short(2)},
    "a maker as a number": {271: (11, 1, "f", 1.5)},
    "a maker beyond the end": {271: (2, 20, "I", 10**6)},
    "a sub-directory beyond the end": {34665: (4, 1, "I", 10**6)},
    "a sub-directory as text": {34665: (2, 3, "3s", b"no")},
    "XMP as numbers": {700: (3, 2, "2H", 1, 2)},
    "a profile beyond the end": {34675: (7, 200, "I", 10**6)},
}


def saved(kind, **options):
    Image.fromarray(SIDEWAYS).save(file := io.BytesIO(), kind, lossless=True, **options)
    return file.getvalue()


@pytest.fixture
def upright(shows, tmp_path):
    """Checks that a file shows what the same pixels show without any metadata, turned a quarter."""

    def check(kind, content):
        (tmp_path / f"a.{kind}").write_bytes(content)
        shows(tmp_path / f"a.{kind}", np.rot90(Image.open(io.BytesIO(saved(kind))), -1))

    return check


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("damage", DAMAGED_TAGS)
def test_a_damaged_tag_costs_neither_the_photo_nor_its_orientation(upright, tmp_path, kind, damage):
    tags = TURN | DAMAGED_TAGS[damage]
    if kind == "tiff":
        tags |= {262: short(2), 277: short(3)}
        upright(
            kind, tiff(tmp_path / "b", SIDEWAYS.tobytes(), 8, tags=tags, shape=SIDEWAYS.shape).read_bytes()
        )
    else:
        upright(kind, saved(kind, exif=b"Exif\0\0" + directory("<", tags)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_tag_does_not_hide_how_a_tiff_is_stored(shows, tmp_path):
    signed = {305: (2, 20, "I", 10**6), 339: short(2), 340: (8, 1, "h", -128), 341: (8, 1, "h", 127)}
    shows(tiff(tmp_path / "a.tif", (WIDE - 128).astype("<i2").tobytes(), 16, tags=signed), GREY)


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_xmp_gives_the_orientation_if_exif_is_junk(upright, kind):
    upright(kind, saved(kind, exif=b"Exif\0\0not a directory", xmp=XMP_TURN))


TURNED = {"exif": b"Exif\0\0" + directory(">", TURN)}


@pytest.mark.parametrize(
    ("marker", "data"),
    [(0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM\3\3"), (0xEE, b"Adobe")],
)
def test_a_cut_jpeg_segment(upright, marker, data):
    content = saved("jpeg", **TURNED)
    upright("jpeg", content[:2] + struct.pack(">BBH", 0xFF, marker, 2 + len(data)) + data + content[2:])


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"tEXt", b"Author\0me", damaged=True),
        chunk(b"iCCP", b"name\0\7junk"),
        chunk(b"pHYs", b"\0"),
        chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(2**21))),
    ],
    ids=["checksum", "profile", "resolution", "long text"],
)
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
def test_a_damaged_png_chunk(upright, extra, place):
    content = saved("png", **TURNED)
    upright("png", content[:place] + extra + content[place:])


def test_a_webp_that_is_cut_within_its_metadata(upright):
    upright("webp", saved("webp", **TURNED, xmp=b"<x:xmpmeta/>")[:-5])


def test_an_avif_whose_exif_is_junk(upright):
    exif = Image.Exif()
    exif.update({271: "maker", 274: 6})
    upright("avif", saved("avif", exif=exif).replace(b"MM\0*", b"junk"))


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff", "avif"])
def test_missing_pixels_are_never_made_up(classifier, tmp_path, kind):
    (tmp_path / f"a.{kind}").write_bytes(saved(kind)[:-40])
    assert isinstance(file_types.read(tmp_path / f"a.{kind}", classifier), Exception)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("bits", "tags"), [(10, {}), (8, DAMAGED_TAGS["a resolution as text"])])
def test_the_size_limit_holds_on_a_second_try(classifier, tmp_path, bits, tags):
    path = tiff(tmp_path / "a.tif", b"00", bits, tags=tags, shape=(12_000, 10_001))
    assert "over the limit of 120,000,000 pixels" in str(file_types.read(path, classifier))


def claiming(path, width, height):
    """A small PNG whose header claims another size."""
    Image.fromarray(GREY).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_files_keep_their_slots_and_are_named_with_the_cause(run_command, golden, tmp_path):
    (folder := tmp_path / "in" / "été 日本").mkdir(parents=True)
    claiming(folder / "large.png", 12_000, 10_001)
    claiming(folder / "vast.png", 60_000, 60_000)
    dicom(folder / "large.dcm", GREY, 8, Rows=60_000, Columns=60_000)
    Image.fromarray(WIDE - 9).save(folder / "signed.tif")
    Image.fromarray(GREY / np.float32(255)).save(folder / "float.tif")
    Image.fromarray(GREY).save(folder / "script.png", format="EPS")
    os.mkfifo(folder / "pipe.png")
    (folder / "link.png").symlink_to("lost.png")
    causes = {
        "large.png": "over the limit of 120,000,000 pixels",
        "vast.png": "exceeds limit",
        "large.dcm": "over the limit of 120,000,000 pixels",
        "signed.tif": "no standard range",
        "float.tif": "no standard range",
        "script.png": "not an image in a supported format",
        "pipe.png": "not a file",
        "link.png": "does not exist",
    }
    dicom(folder / "scan.dcm", DIM, 8)
    Image.fromarray(DIM).save(folder / "scan.png")
    options = ["--model", golden / "hf_vit", "--predictions", tmp_path / "p.csv"]
    warnings = run_command(main, "predict", tmp_path / "in", *options).err.splitlines()
    lines = (tmp_path / "p.csv").read_text("utf-8").splitlines()[1:]
    found = dict(line.removeprefix("été 日本/").split(",", 1) for line in lines)
    assert found.pop("scan.dcm") == found.pop("scan.png") != ",,"
    assert found == dict.fromkeys(causes, ",,")
    for name, cause in causes.items():
        assert any(f"{name}: " in line and cause in line for line in warnings), name


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(sorted(file_types.READERS)), st.floats(0, 1), st.binary(max_size=6), st.booleans())
def test_a_damaged_file_gives_finite_pixels_or_a_cause(
    classifier, tmp_path_factory, suffix, place, junk, torn
):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    dicom(path, GREY.astype("u2"), **CT) if suffix in (".dcm", ".dicom") else Image.fromarray(GREY).save(path)
    content = path.read_bytes()
    start = int(place * len(content))
    path.write_bytes(content[:start] + junk + (b"" if torn else content[start + len(junk) :]))
    found = file_types.read(path, classifier)
    assert isinstance(found, Exception) or (
        found.shape == classifier.input_shape and np.isfinite(found).all()
    )


def test_dicom_without_its_extra_stops_the_run(run_command, monkeypatch, golden, photos, tmp_path):
    dicom(photos / "scan.dcm", GREY, 8)
    monkeypatch.setitem(sys.modules, "pydicom.pixels", None)
    options = ["--model", golden / "hf_vit", "--predictions", tmp_path / "p.csv"]
    outcome = run_command(main, "predict", photos, *options)
    assert (outcome.status, (tmp_path / "p.csv").exists()) == (2, False)
    assert "pip install 'dp-jax[dicom]'" in outcome.err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_std": [0.5, 0, 0.5]}, "positive scale and deviation"),
        ({"image_mean": float("nan")}, "finite mean"),
        ({"rescale_factor": None}, "positive scale"),
        ({"size": 10**6}, "from 1 to 4096 pixels"),
        ({"resample": 9}, "9 is not a valid Resampling"),
    ],
)
def test_damaged_preprocessing_is_blamed_on_the_model_and_not_on_each_image(golden, tmp_path, changes, cause):
    path = shutil.copytree(golden / "hf_convnext", tmp_path / "odd") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(ValueError, match=f"odd: .*{cause}"):
        tta_jax.load_classifier(path.parent)


def test_a_class_folder_may_store_its_accents_apart(tmp_path):
    names = ["cafe\u0301"]
    assert class_folders.truth(names, ["tea", "café"], multi_label=False).tolist() == [[False, True]]
