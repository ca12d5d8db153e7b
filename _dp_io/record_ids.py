"""How a record is known: by a public id, and, to catch copies, by a digest of its file."""

import hashlib
import re
import unicodedata
from typing import Any, Literal, Protocol

# What draws nothing, besides the format characters (category Cf).
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f"  # the controls that are not white space
    # The rest of Unicode's Default_Ignorable_Code_Point, a property that `unicodedata` lacks.
    r"\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8"
    r"\U000e0000-\U000e0fff"
    r"\N{KHITAN SMALL SCRIPT FILLER}]"
)
# These look like a space, but Unicode does not class them as one.
_BLANK = re.compile(r"[\N{BRAILLE PATTERN BLANK}\N{MUSICAL SYMBOL NULL NOTEHEAD}]")
_DIGEST_OF_NOTHING = hashlib.sha256().hexdigest()


class Readable(Protocol):
    """A `Path`, or what reads like one, such as a member of an archive."""

    def is_file(self) -> bool: ...

    def open(self, mode: Literal["rb"], /) -> Any: ...


def canonical(name: str) -> str:
    """One spelling for ids that differ in Unicode form, invisible characters or stray spaces. Case counts.

    Ledgers store the result. A change here needs a new version of their format, and may join ids but never
    separate them, because a stored id no longer shows how it was first spelt.
    """
    while (simpler := _simplified(name)) != name:  # one step can give another more to do
        name = simpler
    return name


def canonical_column(name: str) -> str:
    """The same for the name of a column of ids, whose case does not count."""
    return canonical(canonical(name).casefold())


def _simplified(name: str) -> str:
    if not (name.isascii() and name.isprintable()):
        name = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
        name = unicodedata.normalize("NFKC", _BLANK.sub(" ", _INVISIBLE.sub("", name)))
        name = name.encode("utf-8", "backslashreplace").decode()  # a file's name need not be valid Unicode
    return "/".join([" ".join(part.split()) for part in name.split("/")])


def digest(path: Readable) -> str | None:
    """The first 128 bits of a file's SHA-256, in hexadecimal; None if it is empty or cannot be opened."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
    return None if found == _DIGEST_OF_NOTHING else found[:32]
