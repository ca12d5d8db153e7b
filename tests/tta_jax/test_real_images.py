"""Images as cameras, editors and scanners save them, against the plain PNG that shows the same."""

import json
import os
import shutil
import struct
import sys
import zlib

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tta_jax
from tta_jax import _class_folders, _decoding
from tta_jax._cli import main

COLOUR = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = COLOUR[..., 0].copy()
GREY[0, :2] = 0, 255
DIM = GREY // 4 + 60  # stretching it to its own range would show
WIDE = GREY.astype(np.int32)


@pytest.fixture(scope="module")
def classifier(golden):
    return tta_jax.load_classifier(golden / "hf_vit")


@pytest.fixture
def shows(classifier):
    def check(path, pixels):
        found = _decoding.read(path, classifier)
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
    found = _decoding.read(tmp_path / name, classifier)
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
@given(st.sampled_from(sorted(_decoding.SUFFIXES)), st.floats(0, 1), st.binary(max_size=6), st.booleans())
def test_a_damaged_file_gives_finite_pixels_or_a_cause(
    classifier, tmp_path_factory, suffix, place, junk, torn
):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    dicom(path, GREY.astype("u2"), **CT) if suffix in (".dcm", ".dicom") else Image.fromarray(GREY).save(path)
    content = path.read_bytes()
    start = int(place * len(content))
    path.write_bytes(content[:start] + junk + (b"" if torn else content[start + len(junk) :]))
    found = _decoding.read(path, classifier)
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
    assert _class_folders.true_classes([tmp_path / "cafe\u0301" / "a.png"], tmp_path, ["tea", "café"]) == [1]
