import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from _dp_io.tables import reading

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LISTS = [None, [0.5, -2, 3], [], [1, None, 2], [4, 5, 0.25], None]
ARRAYS = [cell if cell is None else np.array(cell, float) for cell in LISTS]
SAME_LENGTH = [cell or None for cell in LISTS]
EXPECTED = np.array([cell if cell and None not in cell else [np.nan] * 3 for cell in LISTS], np.float32)


def matrix(data, column="vector"):
    table = reading.read(data)
    vectors = table.vectors(column)
    chunks = list(vectors.chunks())
    assert all(chunk.dtype == np.float32 and chunk.shape[1:] == (vectors.width,) for chunk in chunks)
    assert sum(map(len, chunks)) == len(table)
    np.testing.assert_array_equal(np.concatenate(chunks), np.concatenate(list(vectors.chunks())))
    return np.concatenate(chunks)


def frame(cells):
    return pd.DataFrame({"id": range(len(cells)), "vector": cells})


def arrow(kind, cells=LISTS):
    return pa.table({"vector": pa.chunked_array([cells[:1], [], cells[1:]], kind)})


WRITERS = {
    "lists.csv": frame(LISTS).to_csv,
    "arrays.csv": frame(ARRAYS).to_csv,
    "scalars.csv": frame([cell if cell is None else list(cell) for cell in ARRAYS]).to_csv,
    "a.xlsx": frame(LISTS).to_excel,
    "a.jsonl": lambda path: path.write_text("\n".join(json.dumps({"vector": cell}) for cell in LISTS)),
    "pandas.parquet": frame(ARRAYS).to_parquet,
    "texts.parquet": frame([json.dumps(cell) for cell in LISTS]).to_parquet,
    "groups.parquet": lambda path: pq.write_table(arrow(pa.list_(pa.float32())), path, row_group_size=4),
    "fixed.parquet": pl.DataFrame({"vector": SAME_LENGTH}, {"vector": pl.Array(pl.Float32, 3)}).write_parquet,
    "a.feather": frame(LISTS).to_feather,
    "a.npy": lambda path: np.save(path, np.asfortranarray(EXPECTED, ">f8")),
}
IN_PYTHON = {
    "rows": lambda: [{"Vector": cell} for cell in LISTS],
    "lists": lambda: {"vector": LISTS},
    "array": lambda: EXPECTED,
    "masked": lambda: {"vector": np.ma.array(np.nan_to_num(EXPECTED), mask=np.isnan(EXPECTED))},
    "JAX": lambda: {"vector": jnp.asarray(EXPECTED.astype(jnp.bfloat16))},
    "pandas": lambda: frame(ARRAYS),
    "polars": lambda: pl.DataFrame({"vector": LISTS}, {"vector": pl.List(pl.Float64)}),
    "large": lambda: arrow(pa.large_list(pa.float64())),
    "fixed": lambda: arrow(pa.list_(pa.float32(), 3), SAME_LENGTH),
    "tensor": lambda: {"vector": pa.FixedShapeTensorArray.from_numpy_ndarray(EXPECTED)},
}


@pytest.mark.parametrize("form", [*WRITERS, *IN_PYTHON])
def test_every_form_gives_the_same_vectors_and_keeps_every_slot(tmp_path, form):
    if form in WRITERS:
        WRITERS[form](tmp_path / form)
    np.testing.assert_array_equal(matrix(tmp_path / form if form in WRITERS else IN_PYTHON[form]()), EXPECTED)


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.decimal128(5, 1)], ids=str)
def test_any_type_of_number_is_read(kind):
    found = matrix(arrow(pa.list_(kind), [[1, 2], [None, 3], [4, 5]]))
    np.testing.assert_array_equal(found, [[1, 2], [np.nan, np.nan], [4, 5]])


def test_a_cell_that_is_no_vector_is_a_row_of_nan():
    odd = ["", "no", "[1, 2", "[1,, 2]", "[0,5 1,5]", "1,5", 7, pd.NA, [np.nan], [[1, 2]], [1j, 2], {1: 2}]
    found = matrix({"vector": [*odd, "{1,2}", "[ 1.\n  2.]", (1, 2)]})
    np.testing.assert_array_equal(found, [[np.nan] * 2] * len(odd) + [[1, 2]] * 3)


def test_a_table_whose_only_vector_is_not_finite_keeps_its_width():
    assert matrix(np.full((1, 4), np.nan)).shape == (1, 4)


def test_values_too_large_for_float32_are_infinite():
    cells = [[1e300, -1e39, 1.0]]
    for data in (
        {"vector": cells},
        {"vector": [str(cells[0])]},
        np.array(cells),
        frame(cells),
        pa.table({"vector": cells}),
    ):
        assert matrix(data).tolist() == [[np.inf, -np.inf, 1]]


@pytest.mark.parametrize(("rows", "width"), [(9000, 3), (40, 65_536)])
def test_chunks_are_bounded_and_in_order(tmp_path, rows, width):
    values = np.arange(rows * width, dtype=np.float32).reshape(rows, width)
    np.save(tmp_path / "a.npy", values)
    frame(list(values)).to_parquet(tmp_path / "a.parquet", use_dictionary=False)
    for data in (values, tmp_path / "a.npy", tmp_path / "a.parquet"):
        chunks = list(reading.read(data).vectors("vector").chunks())
        assert len(chunks) > 2
        assert not np.shares_memory(chunks[0], values)
        assert np.array_equal(np.concatenate(chunks), values)


@pytest.mark.parametrize("form", [dict, pa.table])
def test_vectors_of_different_lengths_get_one_message(form):
    cells = [*[None] * 40, *[[1, 2]] * 4200, [1, 2, 3], [1]]
    with pytest.raises(ValueError, match="row 40 has 2 values, but row 4240 has 3"):
        matrix(form({"vector": cells}))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a fine film", None], "column 'vector' of the data holds no vectors.*Check --vector-column"),
        (np.arange(3), "holds no vectors"),
        (np.zeros((1, 65_537)), "65,537 values, and the most is 65,536"),
        (["[1 2]", str(np.linspace(-1, 0, 1001))], r"shortened with '\.\.\.'"),
    ],
    ids=range(4),
)
def test_a_column_that_cannot_be_used_gets_one_message(cells, message):
    with pytest.raises(ValueError, match=message):
        matrix({"vector": cells})


def test_an_array_file_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1.0, None]], object))
    with pytest.raises(ValueError, match="is not a NumPy array of numbers"):
        reading.read(tmp_path / "a.npy")
