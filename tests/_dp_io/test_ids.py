import sys
import unicodedata

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from _dp_io import record_ids

# Default_Ignorable_Code_Point in Unicode 14, as Perl's Unicode::UCD lists it.
IGNORABLE = (
    "00AD-00AD 034F-034F 061C-061C 115F-1160 17B4-17B5 180B-180F 200B-200F 202A-202E 2060-206F 3164-3164 "
    "FE00-FE0F FEFF-FEFF FFA0-FFA0 FFF0-FFF8 1BCA0-1BCA3 1D173-1D17A E0000-E0FFF"
)
INVISIBLE = {
    chr(code)
    for first, last in (span.split("-") for span in IGNORABLE.split())
    for code in range(int(first, 16), int(last, 16) + 1)
} | {chr(code) for code in range(256) if unicodedata.category(chr(code)) == "Cc"}
BLANK = {"\N{BRAILLE PATTERN BLANK}", "\N{MUSICAL SYMBOL NULL NOTEHEAD}", "\N{KHITAN SMALL SCRIPT FILLER}"}


def as_in_version_1(name):
    """The spelling under which a ledger of version 1 stored an id."""
    name = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
    name = unicodedata.normalize("NFKC", name).encode("utf-8", "backslashreplace").decode()
    return "/".join(" ".join(part.split()) for part in name.split("/"))


def test_no_invisible_character_makes_another_id():
    assert {record_ids.canonical(f"{mark}ann{mark}/1{mark}") for mark in INVISIBLE | BLANK} == {"ann/1"}
    inside = {record_ids.canonical(f"Zoe{mark}\u0308") for mark in INVISIBLE if not mark.isspace()}
    assert inside == {"Zoë"}
    assert {record_ids.canonical(f"a{space}b") for space in "\t\n\r\x1f\x85\u2028\u2800"} == {"a b"}


def test_every_visible_character_still_counts():
    letters = (chr(code) for code in range(sys.maxunicode + 1))
    assigned = [letter for letter in letters if unicodedata.category(letter) not in ("Cn", "Co", "Cf", "Cs")]
    visible = " ".join(letter for letter in assigned if letter not in INVISIBLE and letter not in BLANK)
    found, expected = record_ids.canonical(visible), unicodedata.normalize("NFKC", visible)
    assert list(found.replace(" ", "")) == list("".join(expected.split()))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text([*"ae /\t\0\xa8\u0301\u0323\u034f\u1100\u1161\u200b\u2800\u3164\ufe0f\uff0f"], max_size=8))
@example("\udcfe\u0301")  # the escape of a stray byte ends in a letter, which the accent then joins
def test_an_id_is_stable_and_can_be_found_from_what_version_1_stored(name):
    found = record_ids.canonical(name)
    assert found == record_ids.canonical(found) == record_ids.canonical(as_in_version_1(name))


@pytest.mark.parametrize("column", ["Who\ufe0f", "Ma\u00df\u034f\u0301", "\u01f0"])
def test_a_column_of_ids_can_be_found_from_what_version_1_stored(column):
    assert record_ids.canonical_column(as_in_version_1(column).casefold()) == record_ids.canonical_column(
        column
    )
