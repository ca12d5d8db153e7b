import csv
import dataclasses
import json
import math
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _dp_io import checkpoints, files, messages
from _dp_io.privacy_record import Link, PrivacyRecord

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


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.text('=+-@\t\r\n,;" 1.eA(\u0663'), min_size=2, max_size=2))
def test_no_cell_is_lost_or_starts_a_formula(tmp_path_factory, row):
    (path := tmp_path_factory.getbasetemp() / "inert.csv").unlink(missing_ok=True)
    files.write_csv(path, row, [])
    with path.open(encoding="utf-8", newline="") as file:
        (found,) = csv.reader(file)
    assert [cell.removeprefix("'") for cell in found] == row
    for cell in found:
        if cell.startswith(tuple("=+-@\t\r")) and cell.strip("+-"):
            assert cell.encode("ascii").strip()[:1] in b"+-"
            float(cell)


def test_every_file_reaches_the_disk_before_the_result_gets_its_name(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(
        os, "fsync", lambda file: flushed.append((os.fstat(file).st_ino, (tmp_path / "out").exists()))
    )
    with files.staged(tmp_path / "out") as draft:
        (draft / "inner").mkdir(parents=True)
        (draft / "inner" / "weights").write_text("x")
    *parts, last = flushed
    assert set(parts) == {(path.stat().st_ino, False) for path in tmp_path.rglob("*")}
    assert last == (tmp_path.stat().st_ino, True)


def one_tensor(dtype="F32", shape=(1,), padding=0, content=bytes(4)):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(content)]}
    header = json.dumps({"t": entry}).encode() + b" " * padding
    return len(header).to_bytes(8, "little") + header + content


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"padding": checkpoints.MAX_HEADER_BYTES}, "over the limit of 10,000,000 bytes"),
        ({"shape": [10**6, 10**6]}, "not a whole safetensors file"),
        ({"shape": [1] * 100}, "not supported"),
        ({"dtype": "F8_E4M3", "shape": [4]}, "not supported"),
        ({"content": np.float32("nan").tobytes()}, "tensor t is not finite"),
        ({"content": np.float32("inf").tobytes()}, "tensor t is not finite"),
        ({"content": np.float32("-inf").tobytes()}, "tensor t is not finite"),
    ],
)
def test_a_checkpoint_that_is_damaged_or_past_a_limit_is_refused_by_name(tmp_path, changes, cause):
    (tmp_path / "odd").write_bytes(one_tensor(**changes))
    with pytest.raises(ValueError, match=f"odd .*{cause}"):
        checkpoints.read_tensors(tmp_path / "odd")


def test_a_tensor_of_logarithms_may_hold_minus_infinity_but_nothing_else_that_is_not_finite(tmp_path):
    for value in ("-inf", "inf", "nan"):
        (tmp_path / value).write_bytes(one_tensor(content=np.float32(value).tobytes()))
    assert checkpoints.read_tensors(tmp_path / "-inf", logarithms=["t"])[0]["t"] == -np.inf
    for value, name in (("inf", "t"), ("nan", "t"), ("-inf", "other")):
        with pytest.raises(ValueError, match="tensor t is not finite"):
            checkpoints.read_tensors(tmp_path / value, logarithms=[name])


def test_settings_that_are_too_deep_or_too_large_are_refused_by_name(tmp_path):
    (path := tmp_path / "config.json").write_text("[" * 10**6)
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        files.read_json(path)
    os.truncate(path, files.MAX_JSON_BYTES + 1)
    with pytest.raises(ValueError, match=r"config\.json is over the limit"):
        files.read_json(path)


def test_a_transposed_tensor_is_stored_as_it_reads(tmp_path):
    tensor = np.arange(6.0).reshape(2, 3).T
    checkpoints.write_tensors(tmp_path / "t", {"t": tensor}, {"key": "value"})
    np.testing.assert_equal(checkpoints.read_tensors(tmp_path / "t"), ({"t": tensor}, {"key": "value"}))


@pytest.mark.parametrize(
    ("value", "text"), [(1.0000001, "1.00001"), (9.9999999999, "10"), (0.1, "0.1"), (math.inf, "inf")]
)
def test_printed_epsilons_are_never_too_low(value, text):
    assert messages.rounded_up(value) == text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "version 2"),
        ({"epsilon": None}, r"damaged: .*\$\.epsilon"),
        ({"epsilon": -1}, "damaged: .* is no guarantee"),
        ({"unit": 3}, r"damaged: .*\$\.unit"),
        ({"not_covered": "copies"}, r"damaged: .*\$\.not_covered"),
        ({"chain": [{"new_records": True}]}, "damaged: it lacks 'noise_multiplier'"),
        ({"training": 3}, "damaged"),
        ({"training": RECORD.to_dict() | {"delta": "small"}}, r"damaged: .*\$\.delta"),
    ],
)
def test_a_newer_or_damaged_privacy_record_is_refused(tmp_path, changes, cause):
    RECORD.write(tmp_path)
    assert PrivacyRecord.read(tmp_path) == RECORD
    (tmp_path / "privacy.json").write_text(json.dumps(RECORD.to_dict() | changes))
    with pytest.raises(ValueError, match=cause) as refusal:
        PrivacyRecord.read(tmp_path)
    assert str(refusal.value).count(str(tmp_path)) == 1


def test_a_privacy_record_keeps_its_optional_fields_in_their_order(tmp_path):
    link = {"run_id": None, "noise_multiplier": 2.0, "new_records": True}
    record = dataclasses.replace(RECORD, training=RECORD, run_id="abc", chain=(Link(**link),))
    record.write(tmp_path)
    assert PrivacyRecord.read(tmp_path) == record
    stored = files.read_json(tmp_path / "privacy.json")
    always = [
        "format_version",
        "private",
        "epsilon",
        "delta",
        "adjacency",
        "unit",
        "mechanism",
        "not_covered",
    ]
    assert (list(stored), list(stored["training"])) == ([*always, "training", "run_id", "chain"], always)
    assert json.dumps(stored["chain"]) == json.dumps([link])


def test_labels_made_of_signs_keep_their_spelling(tmp_path):
    files.write_csv(tmp_path / "t.csv", ["label"], [["+"], ["-"], ["--"], ["--1"]])
    assert (tmp_path / "t.csv").read_text().split() == ["label", "+", "-", "--", "'--1"]


def test_tensor_files_can_be_read_by_whoever_can_read_other_new_files(tmp_path):
    before = os.umask(0o027)
    try:
        checkpoints.write_tensors(tmp_path / "tensors", {"x": np.zeros(1)})
    finally:
        os.umask(before)
    assert (tmp_path / "tensors").stat().st_mode & 0o777 == 0o640
