"""Every form of a table gives the cells of the same data in a CSV file."""

import datetime
import decimal
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from _dp_io.tables import reading

CSV = "Text,label,score,flag,day\n é ,1,0.1,true,2024-02-01\nNA,,,,\n,0,-2,false,2023-12-31\n"
COLUMNS = {
    "Text": [" e\u0301 ", "NA", None],
    "label": [1, None, 0],
    "score": [0.1, None, -2.0],
    "flag": [True, None, False],
    "day": [datetime.date(2024, 2, 1), None, datetime.date(2023, 12, 31)],
}
FRAME = pd.DataFrame(COLUMNS, index=[7, 3, 5]).astype({"score": "float32", "day": "datetime64[ns]"})


def cells(data, column="text", **options):
    return reading.read(data, columns=[[column]], **options).cells(column, option="--text-column")


def write_stream(path):
    table = pa.table(COLUMNS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def write_parts(folder):
    folder.mkdir()
    pq.write_table(pa.table(COLUMNS).slice(1), folder / "part-2.parquet")
    pq.write_table(pa.table(COLUMNS).slice(0, 0), folder / "part-1.parquet")
    FRAME[:1].iloc[:, ::-1].to_parquet(folder / "part-0.parquet", index=False)
    for name in ("_SUCCESS", "._part-0.parquet"):
        (folder / name).touch()


def write_workbook(path, hidden=(), **sheets):
    workbook = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


WRITERS = {
    "pandas.parquet": FRAME.to_parquet,
    "polars.PARQUET": pl.DataFrame(COLUMNS).write_parquet,
    "categories.parquet": FRAME.astype("category").to_parquet,
    "parts": write_parts,
    "pandas.feather": FRAME.to_feather,
    "polars.arrow": pl.DataFrame(COLUMNS).write_ipc,
    "stream.arrow": write_stream,
    "pandas.xlsx": pd.DataFrame(COLUMNS).to_excel,
}
IN_PYTHON = {
    "pandas": FRAME,
    "nullable": FRAME.convert_dtypes(),
    "backed by Arrow": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "categories": pd.DataFrame(COLUMNS).astype("category"),
    "polars": pl.DataFrame(COLUMNS, schema_overrides={"score": pl.Float32, "Text": pl.Categorical}),
    "Arrow": pa.table(FRAME),
    "batch": pa.record_batch(COLUMNS),
    "lists": COLUMNS,
    "series": dict(FRAME),
    "arrays": {name: FRAME[name].to_numpy() for name in FRAME},
}


@pytest.mark.parametrize("form", [*WRITERS, *IN_PYTHON])
def test_every_form_gives_the_cells_of_the_csv_file(tmp_path, form):
    (tmp_path / "a.csv").write_bytes(CSV.encode())
    if form in WRITERS:
        WRITERS[form](tmp_path / form)
    table = reading.read(IN_PYTHON.get(form, tmp_path / form))
    assert (len(table), table.has_header, table.damaged_rows()) == (3, True, [])
    assert table.folder == (tmp_path if form in WRITERS else Path())
    for column in ("text", "label", "score", "flag", "day"):
        assert cells(table, column) == cells(tmp_path / "a.csv", column)


@pytest.mark.parametrize("name", ["xlwt.xls", "odfpy.ods"])
def test_other_spreadsheets_are_read(name):
    path = Path(__file__).parent / "saved_by_tools" / name
    assert (cells(path), cells(path, "label")) == (["a", "é", None], ["1", None, "0"])


def test_rows_in_python_keep_the_spelling_of_their_numbers():
    values = [1.0, 1, np.int8(2), np.True_, decimal.Decimal("1.50"), pd.NA, pd.NaT, np.float32("nan")]
    assert cells([{"text": value} for value in values]) == ["1.0", "1", "2", "true", "1.50", None, None, None]


@pytest.mark.parametrize("other", [None, 0.5, "a", True, [1], pd.NA], ids=repr)
def test_one_cell_does_not_change_how_another_is_read(other):
    column = [2**60 + 1, 1.0, "1.0", other]
    for data in ({"text": column}, pd.DataFrame({"text": column}, dtype=object)):
        assert cells(data)[:3] == ["1152921504606846977", "1", "1.0"]


def test_a_missing_id_does_not_round_the_others():
    ids = pd.array([2**60 + 1, None], "Int64")
    for data in ({"text": ids}, pd.DataFrame({"text": ids}), pa.table({"text": ids})):
        assert cells(data) == ["1152921504606846977", None]


def test_one_column_of_a_parquet_file_is_read_without_the_others(tmp_path):
    pq.write_table(pa.table({"a.b": ["x", "y"], "vector": [[1.0], [2.0]]}), path := tmp_path / "a.parquet")
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(1).data_page_offset)
        file.write(b"\xff" * 16)
    assert cells(path, "a.b") == ["x", "y"]
    with pytest.raises(ValueError, match=r"a\.parquet is damaged"):
        reading.read(path).vectors("vector")


def test_a_file_that_changes_while_in_use_is_refused(tmp_path):
    FRAME.to_parquet(path := tmp_path / "a.parquet")
    table = reading.read(path)
    FRAME[:2].to_parquet(path)
    with pytest.raises(ValueError, match="changed while it was read"):
        cells(table)


def test_a_sheet_may_have_a_title_and_keeps_its_empty_rows(tmp_path, capsys):
    rows = [["Films"], [], [None, "text", "label"], [None, "a", 1], [], [None, "#N/A", 0, "a note"]]
    path = write_workbook(tmp_path / "a.xlsx", May=rows)
    assert (cells(path), cells(path, "label")) == (["a", None, None], ["1", None, "0"])
    assert "is line 3; what is above is skipped" in capsys.readouterr().err


def test_a_row_of_a_sheet_cannot_pass_for_its_header(tmp_path):
    with pytest.raises(ValueError, match="could be line 1 or line 3"):
        cells(write_workbook(tmp_path / "a.xlsx", May=[["review", "label"], ["a", 1], ["text", 0], ["b", 1]]))


def test_the_columns_choose_among_several_sheets(tmp_path, capsys):
    sheets = {"Notes": [["Read me"]], "May": [["text"], ["a"]], "June": [["text"], ["b"]]}
    assert cells(write_workbook(tmp_path / "a.xlsx", hidden=["May"], **sheets)) == ["b"]
    assert "only the sheet 'June'" in capsys.readouterr().err
    with pytest.raises(ValueError, match="could be on the sheets 'May', 'June';"):
        cells(write_workbook(tmp_path / "a.xlsx", **sheets))
    with pytest.raises(ValueError, match="could be on the sheets 'Notes', 'May', 'June';"):
        cells(tmp_path / "a.xlsx", "review")


@pytest.mark.parametrize("name", ["pandas.parquet", "pandas.feather", "stream.arrow", "pandas.xlsx", "a.npy"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_file_that_was_cut_short_gets_one_message(tmp_path, name, kept):
    WRITERS.get(name, lambda path: np.save(path, np.eye(9)))(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        cells(path)


def test_a_folder_must_hold_parts_of_one_table(tmp_path):
    FRAME.to_parquet(tmp_path / "partitioned", partition_cols=["Text"])
    with pytest.raises(ValueError, match="is partitioned by value"):
        reading.read(tmp_path / "partitioned")
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME[["label"]].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="have different columns"):
        reading.read(tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"text": ["a"], "label": [1, 2]}, "'text' has 1 rows, but 'label' has 2"),
        ({"text": "a fine film"}, "column 'text' of the data should be a list"),
        (FRAME.to_dict(), "column 'Text' of the data should be a list"),
        ({}, "has no rows"),
        (FRAME[:0], "has no rows"),
        (pd.DataFrame([[1, 2]], columns=["text", "text"]), "several columns of one name"),
        (pa.table([[1], [2]], names=["text", "text"]), "more than one column named 'text'"),
        (pl.LazyFrame(COLUMNS), "data must be"),
        (np.zeros((2, 2, 2)), r"should be a 2-D array .* shape \(2, 2, 2\)"),
    ],
    ids=range(9),
)
def test_data_that_is_no_table_gets_one_message(data, message):
    with pytest.raises(ValueError, match=message):
        cells(data)


@pytest.mark.parametrize(
    ("module", "data", "extra"),
    [
        ("pyarrow", "a.parquet", "parquet"),
        ("python_calamine", "a.xlsx", "excel"),
        ("narwhals.stable.v2", FRAME, "dataframes"),
    ],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, module, data, extra):
    if isinstance(data, str):
        (data := tmp_path / data).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf"dp-jax\[{extra}\]"):
        reading.read(data)
