"""Files that have no extension, as DICOM exports name them."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest

from tta_jax._images import batching, file_types
from tta_jax._images.image_set import open_images

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def test_the_name_alone_makes_a_file_a_record(tmp_path):
    records = ["1.2.840.113619.2.55", "IM.0001", "IM0001", "notes", "v1.2/IM0002"]
    for name in (*records, "DICOMDIR", "v1.2/ReadMe", "LICENSE", ".DS_Store", "__MACOSX/IM0001", "IM1.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"" if name in records else (SAMPLES / "MR_small.dcm").read_bytes())
    assert [record.id for record in open_images(tmp_path).records] == records


@pytest.mark.parametrize("packed", [False, True])
def test_content_chooses_the_decoder_and_never_the_slot(photos, classifier, tmp_path, packed):
    (folder := tmp_path / "export").mkdir()
    originals = [SAMPLES / "MR_small.dcm", SAMPLES / "MR_small_implicit.dcm", photos / "cat" / "0.png"]
    scan, implicit, photo = (path.read_bytes() for path in originals)
    meta_end = 144 + int.from_bytes(implicit[140:144], "little")
    contents = [scan, scan[132:], implicit[meta_end:], b"a note", photo]
    for index, content in enumerate(contents):
        (folder / f"1.2.{index}").write_bytes(content)
    files = open_images(shutil.make_archive(folder, "zip", folder) if packed else folder).files
    (batch,) = batching.read([files], classifier, 5, "")
    assert batch.readable.tolist() == [True, True, True, False, True]
    expected = [file_types.read(originals[index], classifier) for index in (0, 0, 1, 2)]
    np.testing.assert_array_equal(batch.pixels[batch.readable], expected)


def test_without_the_extra_the_message_names_it(classifier, tmp_path, monkeypatch):
    shutil.copy(SAMPLES / "MR_small.dcm", tmp_path / "IM1")
    monkeypatch.setitem(sys.modules, "pydicom.pixels", None)
    with pytest.raises(ValueError, match=r"none of the 1 .*IM1: reading DICOM needs the `dicom` extra"):
        batching.require_readable(open_images(tmp_path), classifier)
