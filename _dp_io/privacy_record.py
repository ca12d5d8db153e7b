"""The privacy record that travels with every output: `privacy.json`, or a release's metadata."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from _dp_io import files, formats, messages

FILE_NAME = "privacy.json"
FORMAT_VERSION = 1


class Link(NamedTuple):
    """One adaptation of a chain."""

    run_id: str | None
    noise_multiplier: float
    new_records: bool  # it used no record that an earlier link had used


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyRecord:
    """A guarantee and its limits. An infinite epsilon means that there is no guarantee.

    `training` is the separate guarantee of the weights that made this output, if they were trained privately.
    `run_id` is the random name under which a ledger was charged for this output. `chain` lists the
    adaptations that `epsilon` covers, oldest first, if there are several; `mechanism` is the last one's.
    """

    epsilon: float
    delta: float
    adjacency: str
    unit: str
    mechanism: Mapping[str, Any]
    not_covered: tuple[str, ...]
    training: "PrivacyRecord | None" = None
    run_id: str | None = None
    chain: tuple[Link, ...] = ()

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon)

    def to_dict(self) -> dict[str, Any]:
        optional = {
            "training": self.training and self.training.to_dict(),
            "run_id": self.run_id,
            "chain": [link._asdict() for link in self.chain],
        }
        own = {name: value for name, value in dataclasses.asdict(self).items() if name not in optional}
        present = {name: value for name, value in optional.items() if value}
        return {"format_version": FORMAT_VERSION, "private": self.private, **own, **present}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], *, source: Path) -> "PrivacyRecord":
        """Parses a stored record. `source` is named if the record is damaged or too new."""
        name = f"the privacy record of {source}"
        formats.check_version(stored.get("format_version"), FORMAT_VERSION, source=name)
        with formats.parsing(name):
            record = cls(
                epsilon=float(stored["epsilon"]) if stored["private"] else math.inf,
                delta=float(stored["delta"]),
                adjacency=stored["adjacency"],
                unit=stored["unit"],
                mechanism=dict(stored["mechanism"]),
                not_covered=tuple(stored["not_covered"]),
                training=cls.of_training(stored, source=source),
                run_id=_run_id(stored),
                chain=tuple(
                    Link(_run_id(link), float(link["noise_multiplier"]), link["new_records"] is True)
                    for link in map(dict, stored.get("chain", ()))
                ),
            )
            if not (record.epsilon >= 0 and 0 <= record.delta < 1):
                raise ValueError(f"epsilon {record.epsilon} with delta {record.delta} is no guarantee")
            return record

    @classmethod
    def of_training(cls, stored: Mapping[str, Any], *, source: Path) -> "PrivacyRecord | None":
        """The record under the key `training`, if there is one."""
        return cls.from_dict(dict(stored["training"]), source=source) if "training" in stored else None

    def write(self, folder: Path) -> None:
        files.write_json(folder / FILE_NAME, self.to_dict())

    @classmethod
    def read(cls, folder: Path) -> "PrivacyRecord":
        return cls.from_dict(files.read_json(folder / FILE_NAME), source=folder)

    def summary(self) -> str:
        """One line for a person."""
        if not self.private:
            return "NOT PRIVATE: this output has no privacy guarantee."
        return (
            f"Certified: epsilon {messages.rounded_up(self.epsilon)}, delta {self.delta:g}, per {self.unit}."
        )


def _run_id(stored: Mapping[str, Any]) -> str | None:
    return None if stored.get("run_id") is None else str(stored["run_id"])


def find(path: Path) -> tuple[PrivacyRecord, str]:
    """The record of any output, and that output's kind: adapted, sender, head or release."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_file() and path.suffix != ".json":
        return PrivacyRecord.from_dict(_of_release(path), source=path), "release"
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(
            f"{path} has no {FILE_NAME}, so it states no guarantee; for a receiver, give its model's folder"
        )
    record = PrivacyRecord.from_dict(files.read_json(file), source=path)
    if "method" in record.mechanism:
        return record, "adapted"
    return record, "head" if (file.parent / "receiver.json").is_file() else "sender"


def _of_release(path: Path) -> dict[str, Any]:
    from _dp_io import checkpoints  # it imports NumPy, which would slow every `--help`

    try:
        stored = checkpoints.read_tensors(path, metadata_only=True)[1]["privacy"]
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"{path} holds no privacy record; give a model's folder or a whole release. "
            "Predictions, reports and ledgers are not private"
        ) from error
    with formats.parsing(path):
        return dict(json.loads(stored))
