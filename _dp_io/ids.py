"""How a record is known: by a public id, and, to catch copies, by a digest of its file."""

import hashlib
import os
import unicodedata
from pathlib import Path


def canonical(name: str) -> str:
    """One spelling for ids that differ in Unicode form, invisible characters or stray spaces. Case counts."""
    if not name.isascii():
        visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
        # A file's name need not be valid Unicode.
        name = unicodedata.normalize("NFKC", visible).encode("utf-8", "backslashreplace").decode()
    return "/".join([" ".join(part.split()) for part in name.split("/")])


def digest(path: Path) -> str | None:
    """The first 128 bits of a file's SHA-256, in hexadecimal; None if it is empty or cannot be opened."""
    try:
        if not os.path.isfile(path) or not path.stat().st_size:  # noqa: PTH113 (it never raises)
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return None
