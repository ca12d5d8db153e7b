"""Tables as pandas, R, spreadsheets and GLUE write them give the right rows, or ask for --quoting."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _dp_io.tables import reading

SAVED = Path(__file__).parent / "saved_by_tools"


def write(path, content):
    path.write_bytes(content.encode())
    return path


def column(path, name="sentence", **options):
    return reading.read(path, columns=[[name]], **options).cells(name, option="--text-column")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("carriage_return.csv", "dull\rfilm"),
        ("quoted_header.tsv", 'a "dull" film'),
        ("tabs.csv", "dull, very dull"),
    ],
)
def test_a_file_whose_header_shows_its_format_needs_no_option(capsys, name, text):
    assert column(SAVED / name) == ["a good plot", text, "the cast"]
    assert column(SAVED / name, "label") == ["liked", "disliked", "liked"]
    assert not capsys.readouterr().err


def test_a_quoted_line_break_under_a_plain_header_is_settled_by_the_option():
    path = SAVED / "quoted_cell.tsv"
    with pytest.raises(ValueError, match=r"line 3 of .* give --quoting standard .* or --quoting none"):
        column(path)
    assert column(path, quoting="standard") == ["a good plot", "dull\nfilm", "the cast"]
    assert column(path, quoting="none") == ["a good plot", '"dull', 'film"', "the cast"]


@pytest.mark.parametrize(
    "rows",
    [
        '"a\tb"\t1\nc\t0\n',
        '"a\nb"\t1\nc\t0\n',
        'a\t"1\nb\t0"\n',  # each of its lines could be a row
        '"a\nb"\t1\n"Bare" quotes\t0\n',  # another row's quotes do not hide it
    ],
)
def test_quotes_that_could_change_the_rows_or_columns_are_refused(tmp_path, rows):
    with pytest.raises(ValueError, match=r"line 2 .* can be read in two ways"):
        column(write(tmp_path / "a.tsv", "sentence\tlabel\n" + rows))


def test_bare_quotes_as_in_glue_are_text_with_no_option_or_warning(tmp_path, capsys):
    texts = ['" It opens', 'and closes . "', '"Smash" is an album', '" Whole . "', 'a 5" disk', '"']
    path = write(tmp_path / "a.tsv", "n\tsentence\n" + "".join(f"1\t{text}\n" for text in texts))
    assert column(path) == texts
    assert not capsys.readouterr().err


def test_quotes_that_change_only_a_text_are_kept_and_pointed_out(tmp_path, capsys):
    path = write(tmp_path / "a.tsv", 'sentence\tlabel\nfine\t1\n"a ""dull"" film"\t0\n')
    assert column(path, quoting="standard") == ["fine", 'a "dull" film']
    assert column(path, quoting="none") == ["fine", '"a ""dull"" film"']
    assert not capsys.readouterr().err
    assert column(path) == ["fine", '"a ""dull"" film"']
    assert "give --quoting standard" in capsys.readouterr().err


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    rows=st.lists(st.lists(st.text('"\n\t, a', max_size=5), min_size=2, max_size=2), min_size=1, max_size=3),
    style=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    width=st.sampled_from([1, 2]),
)
def test_a_quoting_writers_rows_are_never_split_or_merged(tmp_path_factory, rows, style, width):
    writer = csv.writer(buffer := io.StringIO(), delimiter="\t", quoting=style, lineterminator="\n")
    writer.writerows(row[:width] for row in [["sentence", "label"], *rows])
    path = write(tmp_path_factory.getbasetemp() / "written.tsv", buffer.getvalue())
    texts = [row[0].strip() or None for row in rows]
    assert column(path, quoting="standard") == texts
    if style == csv.QUOTE_ALL:
        assert column(path) == texts
    elif any({*"\n\t"} & {*"".join(row[:width])} for row in rows):
        with pytest.raises(ValueError, match="--quoting"):
            column(path)
    else:
        assert len(column(path)) == len(rows)


def test_the_row_names_and_backslashes_of_r_are_read(tmp_path):
    content = '"sentence"\t"label"\n"1"\t"a\\b"\t1\n"2"\t"dull\nfilm"\t0\n'
    assert column(write(tmp_path / "a.tsv", content)) == ["a\\b", "dull\nfilm"]
    path = write(tmp_path / "a.tsv", content + '"3"\t"so \\"fine\\"\nand more"\t1\n')
    with pytest.raises(ValueError, match=r"line 5 .* give --quoting backslash"):
        column(path)
    assert column(path, quoting="backslash") == ["a\\b", "dull\nfilm", 'so "fine"\nand more']


def test_unquoted_row_names_are_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="one more cell than its header"):
        column(write(tmp_path / "a.tsv", "sentence\tlabel\n1\tfine\t1\n2\tdull\t0\n"))


def test_a_csv_file_with_bare_quotes_is_read_with_the_option(tmp_path):
    path = write(tmp_path / "a.csv", 'sentence,label\n"Smash" sold,1\n"open,0\n')
    with pytest.raises(ValueError, match=r"line 2 .* --quoting none"):
        column(path)
    assert column(path, quoting="none") == ['"Smash" sold', '"open']


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.tsv", 'sentence,label\n"a, b",1\nc,0\n', "a, b"),
        ("a.csv", 'sentence\tlabel\n"a\n""b"""\t1\nc\t0\n', 'a\n"b"'),
        ("a.tsv", '"sentence"\t"label"\n"a"\t1\t\n"c"\t0\t\n', "a"),
        ("a.tsv", "sentence;label\na, b;1\nc;0\n", "a, b"),
        ("a.csv", "May\nsentence\tlabel\nsentence, b\t1\nc\t0\n", "sentence, b"),
        ("a.csv", 'sentence,label\r\na\r"b,1\r\nc,0\r\n', 'a\r"b'),
        ("a.csv", 'sentence,label\ra\nb,"1"\rc,0\r', "a\nb"),
        ("a.csv", 'sentence,label\r\r\na,"1"\r\r\nc,0\r\r\n', "a"),
    ],
)
def test_the_header_sets_the_separator_and_the_line_ending(tmp_path, name, content, first):
    assert column(write(tmp_path / name, content)) == [first, "c"]


def test_rows_that_end_unlike_the_header_are_pointed_out(tmp_path, capsys):
    assert column(write(tmp_path / "a.csv", "sentence,label\na,1\rb,0\nc,0\n")) == [None, "c"]
    assert "end every line as the header ends" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "quoting", "message"),
    [
        (SAVED / "tabs.csv", "excel", "must be one of standard, backslash, none"),
        ("a.jsonl", "none", "only for a .csv or .tsv file"),
        ([{"sentence": "a"}], "none", "only for a .csv or .tsv file"),
    ],
)
def test_a_quoting_that_cannot_apply_is_refused(data, quoting, message):
    with pytest.raises(ValueError, match=message):
        reading.read(data, quoting=quoting)
