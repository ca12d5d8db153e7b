import json
import math

import numpy as np
import pytest

from _dp_io import checkpoints, files, terminal
from _dp_io.privacy import PrivacyRecord

RECORD = PrivacyRecord(
    epsilon=1.0, delta=0.0, adjacency="replace_one", unit="row", mechanism={"name": "cap"}, not_covered=("x",)
)


def test_a_failed_write_leaves_nothing(tmp_path):
    def write():
        with files.staged(tmp_path / "out") as draft:
            draft.mkdir()
            (draft / "half").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert not list(tmp_path.iterdir())


def test_a_result_that_appears_meanwhile_is_not_replaced(tmp_path):
    def write():
        with files.staged(tmp_path / "out") as draft:
            draft.write_text("ours")
            (tmp_path / "out").write_text("theirs")

    with pytest.raises(FileExistsError):
        write()
    assert (tmp_path / "out").read_text() == "theirs"


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    files.write_csv(
        tmp_path / "t.csv", ["=h"], [["=A1"], ["+x"], ["-1+2"], ["@a"], ["-1"], ["-2.5e3"], [-3], ["a=b"]]
    )
    assert (tmp_path / "t.csv").read_text().split() == [
        "'=h",
        "'=A1",
        "'+x",
        "'-1+2",
        "'@a",
        "-1",
        "-2.5e3",
        "-3",
        "a=b",
    ]


def test_a_transposed_tensor_is_stored_as_it_reads(tmp_path):
    tensor = np.arange(6.0).reshape(2, 3).T
    checkpoints.write_tensors(tmp_path / "t", {"t": tensor}, {"key": "value"})
    np.testing.assert_equal(checkpoints.read_tensors(tmp_path / "t"), ({"t": tensor}, {"key": "value"}))


@pytest.mark.parametrize(
    ("value", "text"), [(1.0000001, "1.00001"), (9.9999999999, "10"), (0.1, "0.1"), (math.inf, "inf")]
)
def test_printed_epsilons_are_never_too_low(value, text):
    assert terminal.rounded_up(value) == text


@pytest.mark.parametrize(
    ("changes", "cause"), [({"format_version": 2}, "version 2"), ({"epsilon": None}, "damaged")]
)
def test_a_newer_or_damaged_privacy_record_is_refused(tmp_path, changes, cause):
    RECORD.write(tmp_path)
    assert PrivacyRecord.read(tmp_path) == RECORD
    (tmp_path / "privacy.json").write_text(json.dumps(RECORD.to_dict() | changes))
    with pytest.raises(ValueError, match=cause):
        PrivacyRecord.read(tmp_path)


def test_labels_made_of_signs_keep_their_spelling(tmp_path):
    files.write_csv(tmp_path / "t.csv", ["label"], [["+"], ["-"], ["--"], ["--1"]])
    assert (tmp_path / "t.csv").read_text().split() == ["label", "+", "-", "--", "'--1"]
