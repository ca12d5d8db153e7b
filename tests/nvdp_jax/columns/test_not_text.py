from pathlib import Path

import numpy as np
import pytest

from _dp_io.tables import reading
from nvdp_jax._columns import input_columns
from nvdp_jax.encoders._load import load

VECTOR = np.linspace(-1e-5, 0.12, 384, dtype=np.float32)


@pytest.fixture(scope="module")
def encoder():
    return load(Path(__file__).parents[1] / "data" / "bert")


@pytest.mark.parametrize(
    ("cell", "warning"),
    [
        (str(VECTOR.tolist()), "vectors"),
        (str(VECTOR), "vectors"),
        (repr(VECTOR[None]), "vectors"),
        (str(list(VECTOR)), "vectors"),
        ("tensor([0.12, ..., -0.5, 1.0])", "vectors"),
        ("{0.12,-0.5}", "vectors"),
        ("0,12; -0,5", "vectors"),
        (VECTOR.tolist(), "vectors"),
        (VECTOR, "vectors"),
        ("clips/a.WAV", "paths of clips"),
    ],
    ids=range(10),
)
def test_a_text_column_that_holds_no_text_is_pointed_out(encoder, capsys, cell, warning):
    table = reading.read([{"a": "fine", "b": cell}, {"a": "dull", "b": cell}, {"a": "poor", "b": ""}])
    assert len(input_columns.prepare(table, encoder, ["a", "b"])) == 3
    (line,) = capsys.readouterr().err.splitlines()
    assert f"column 'b' seems to hold {warning}" in line


def test_sentences_with_numbers_are_not_pointed_out(encoder, capsys):
    texts = ["[1] is a fine film", "10, 10, 10!", "a 3 of 5", "see a.wav", None, float("nan")]
    input_columns.prepare(reading.read([{"text": text} for text in texts]), encoder, ["text"])
    assert not capsys.readouterr().err
