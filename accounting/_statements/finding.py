"""Finding the privacy record of any output: a model's folder, its `privacy.json`, or a release."""

import json
from pathlib import Path
from typing import Any

from _dp_io import checkpoints, files, formats
from _dp_io.privacy_record import FILE_NAME, PrivacyRecord


def find(path: Path) -> tuple[PrivacyRecord, str]:
    """The record of any output, and that output's kind: adapted, sender, head or release."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_file() and path.suffix != ".json":
        return PrivacyRecord.from_dict(_stored_in_release(path), source=path), "release"
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(
            f"{path} has no {FILE_NAME}, so it states no guarantee; for a receiver, give its model's folder"
        )
    record = PrivacyRecord.from_dict(files.read_json(file), source=path)
    if "method" in record.mechanism:
        return record, "adapted"
    return record, "head" if (file.parent / "receiver.json").is_file() else "sender"


def _stored_in_release(path: Path) -> dict[str, Any]:
    try:
        stored = checkpoints.read_tensors(path, metadata_only=True)[1]["privacy"]
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"{path} holds no privacy record; give a model's folder or a whole release. "
            "Predictions, reports and ledgers are not private"
        ) from error
    with formats.parsing(path):
        return dict(json.loads(stored))
