import contextlib
import csv
import io
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _dp_io.tables import reading


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=(["text"],), **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return reading.read(path, columns=columns, **options)

    return read


def cells(table, column="text"):
    return table.cells(column, option="--text-column")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\nNA,01\n"""so"", é",1.0\n'),
        ("a.CSV", '\ufeff\r\n Text ,LABEL,\r\nNA, 01 \r\n\r\n"""so"", é",1.0,,\r\n\r\n'),
        ("a.csv", 'label;text\r01;NA\r1.0;"""so"", é"'),
        ("a.csv", 'text, label\nNA, 01\n """so"", e\u0301", 1.0'),
        ("a.csv", '"Best" of May\ntext,label\nNA,01\n"""so"", é",1.0\n'),
        ("a.csv", 'Films, May\n\ntext,label\nNA,01\n"""so"", é",1.0\n'),
        ("a.csv", 'sep=;\r\nFilms, May;;\r\nid, old;text;label\r\n1;NA;01\r\n2;"""so"", é";1.0'),
        ("a.tsv", 'May\t\ntext\tlabel\nNA\t01\n"so", é\t1.0'),
        ("a.tsv", 'text\tlabel\r\nNA\t01\r\n"so", é\t1.0\r\n'),
        ("a.jsonl", '{"text": "NA", "label": "01"}\n\n{"label": 1.0, "Text": "\\"so\\", é"}\n'),
    ],
)
def test_every_format_gives_the_cells_as_spelled(read, name, content):
    table = read(name, content)
    assert (cells(table), cells(table, "label")) == (["NA", '"so", é'], ["01", "1.0"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\na,1\n,1\nshort\nun, quoted,1\n,\nb,0\n"),
        ("a.csv", 'text\na\n\n""\n  \n" "\nb\n'),
        ("a.tsv", "text\tlabel\na\t1\n\t1\nshort\ntab\tinside\t1\n\t\nb\t0\n"),
        ("a.tsv", "text\na\n\n \n\n\t\nb"),
        ("a.jsonl", '{"text": "a"}\n{"text": nul\n[1]\n{"text": null}\n{"other": 1}\n{"text": "b"}'),
        ("a.jsonl", '{"text": "a"}\n{"text": NaN}\n{"text": ["x"]}\n7\n' + "[" * 10**5 + '\n{"text": "b"}'),
    ],
    ids=range(6),
)
def test_an_unusable_row_keeps_its_place(read, name, content):
    assert read(name, content).texts(["text"]) == [("a",), None, None, None, None, ("b",)]


def test_a_quote_in_a_tsv_does_not_reach_the_next_row(read):
    assert cells(read("a.tsv", 'text\n"open\nnext\u2028line\nclose"\n', quoting="none")) == [
        '"open',
        "next\u2028line",
        'close"',
    ]


def test_one_rows_keys_do_not_change_how_another_is_read(read):
    assert cells(read("a.jsonl", '{"text": "a"}\n{"TEXT": "b"}\n{"Text": "x", "text": "c"}')) == list("abc")


def test_huge_cells_and_broken_escapes_are_still_text(read):
    limit = csv.field_size_limit()
    assert cells(read("a.csv", "text\n" + "x" * (limit + 1))) == ["x" * (limit + 1)]
    assert csv.field_size_limit() == limit
    assert cells(read("a.jsonl", '{"text": "a\\ud83d"}\n{"text": true}')) == ["a?", "true"]


def test_a_pair_needs_both_texts():
    table = reading.read([{"question": "q", "sentence": "s"}, {"question": "q", "sentence": float("nan")}])
    assert table.texts(["question", "sentence"]) == [("q", "s"), None]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.text(',;"\n\r\t\x00 aé\u2028\\'), min_size=1, max_size=5))
def test_whatever_the_standard_writers_write_is_read_back(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("tables")
    csv.writer(buffer := io.StringIO()).writerows([("text",), *((text,) for text in texts)])
    (folder / "a.csv").write_bytes(buffer.getvalue().encode())
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    (folder / "a.jsonl").write_bytes("\n".join(lines).encode())
    for name in ("a.csv", "a.jsonl"):
        assert cells(reading.read(folder / name, columns=[["text"]])) == [
            text.strip() or None for text in texts
        ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,stars\nfine,3\n", "no column 'text'; its columns are 'review', 'stars'"),
        ("a.csv", "review,label\nfine,1\ntext,0\ndull,0\n", "could be line 1 or line 3"),
        ("a.csv", "review\ntext\nfine\ntext\ndull\n", "could be line 1 or line 2"),
        ("a.csv", "May\n" * 20 + "text,label\nfine,1\n", "its columns are 'May'"),
        ("a.csv", "text,text\na,b\n", "more than one column named 'text'"),
        ("a.csv", 'text\na\n"open\nb\n', "line 3 of .*a.csv is not valid CSV"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2 of .*a.csv is not UTF-8"),
        ("a.csv", "review\tlabel\na\t1\n", "its columns are 'review', 'label'"),
        ("a.tsv", "review\tlabel\nfine\t1\ntext, too\t0\ndull\t0\n", "could be line 1 or line 3"),
        ("a.csv", "text\n", "has no rows"),
        ("a.tsv", "", "has no rows"),
        ("a.jsonl", '[{"text": "a"}]', "each line should be one JSON object"),
        ("a.docx", "text\na\n", "should end in .csv, .tsv, .jsonl"),
    ],
)
def test_a_file_that_cannot_be_read_safely_gets_one_message(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        cells(read(name, content))


def test_a_carriage_return_inside_a_text_does_not_split_its_row(tmp_path):
    (tmp_path / "t.tsv").write_bytes(b"sentence\r\ngood\r\nbad\rfilm\r\n")
    assert reading.read(tmp_path / "t.tsv").texts(["sentence"]) == [("good",), ("bad\rfilm",)]
    (tmp_path / "t.csv").write_bytes(b"sentence\ngood\nbad\rfilm\n")
    assert reading.read(tmp_path / "t.csv").texts(["sentence"]) == [("good",), ("bad\rfilm",)]


def test_a_single_column_keeps_unquoted_commas_and_may_have_a_title(read, capsys):
    assert cells(read("a.csv", 'Marks\nscore\n3,5\n"4,5"\n2\n', [["score"]]), "score") == ["3,5", "4,5", "2"]
    assert "is line 2; what is above is skipped" in capsys.readouterr().err


QUESTIONS = {
    "rows": (lambda table: table.rows, [{"text": "fine", "label": "1"}]),
    "title": (lambda table: table.has("May"), False),
    "label": (lambda table: table.has("label"), True),
    "cells": (cells, ["fine"]),
}


@pytest.mark.parametrize("first", QUESTIONS)
def test_no_answer_depends_on_which_question_came_first(read, first):
    table = read("a.csv", "May\ntext,label\nfine,1\n")
    for question, answer in (QUESTIONS[first], *QUESTIONS.values()):
        assert question(table) == answer


def test_a_header_may_be_wrapped_and_a_path_keeps_its_accents_apart(read):
    table = read("a.csv", '"Audio\nfile",n\r\ne\u0301.wav,1\r\n', [["audio file"]])
    assert table.paths("audio file", option="") == ["e\u0301.wav"]


def test_rows_are_named_in_runs(capsys):
    reading.warn_of_gaps([None, 1, None, None, None, 1, *[None, 1] * 5], "are lost")
    assert "9 of 16 rows are lost (counting from 0: 0, 2-4, 6, 8, 10, 12, 14)" in capsys.readouterr().err


# Pieces that could pass for a header, a separator or the end of a row.
TRICKY = st.lists(st.sampled_from(["text", "label", "NA", "é", *',;"\n\r\t \x0c\x85\ufeff']), max_size=4)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(TRICKY.map("".join), TRICKY.map("".join)), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["May"]], [["Films; May, 2024", ""], ["", ""]]]),
    width=st.sampled_from([1, 2]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_row_is_read_from_its_own_cells_however_the_file_is_saved(
    tmp_path_factory, rows, separator, ending, title, width, encoding
):
    def line(record):
        if separator == "\t":
            return "\t".join(record) + ending
        csv.writer(buffer := io.StringIO(), delimiter=separator).writerow(record)
        return buffer.getvalue().removesuffix("\r\n") + ending

    if separator == "\t":  # a TSV's cells cannot hold these
        rows = [[cell.translate(dict.fromkeys(map(ord, "\t\r\n"))) for cell in row] for row in rows]
    records = [*(title if width == 2 else []), [" Text", "LABEL"], *rows]
    path = tmp_path_factory.getbasetemp() / ("saved.tsv" if separator == "\t" else "saved.csv")
    path.write_bytes("".join(line(record[:width]) for record in records).encode(encoding))
    table = reading.read(path, columns=[["text"]], quoting="none" if separator == "\t" else None)
    for index, column in enumerate(["text", "label"][:width]):
        assert cells(table, column) == [row[index].strip() or None for row in rows]


@pytest.mark.parametrize(
    ("header", "lines"), [("review", ["text", "a", ""]), ("review,label", ["text,1", "text,", "a,1", ","])]
)
def test_without_its_header_a_file_is_refused_before_one_row_can_move_the_others(read, header, lines):
    readings = {}
    for rows in itertools.product(lines, repeat=4):
        with contextlib.suppress(ValueError):
            readings[rows] = cells(read("a.csv", "\n".join([header, *rows, ""])))

    def distance(one, other):
        return sum(a != b for a, b in zip(one, other, strict=True))

    neighbours = [pair for pair in itertools.combinations(readings, 2) if distance(*pair) == 1]
    assert {distance(readings[one], readings[other]) for one, other in neighbours} <= {0, 1}
    assert neighbours
