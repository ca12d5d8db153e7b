"""The privacy record that travels with every output: `privacy.json`, or a release's metadata."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _dp_io import files, formats, terminal

FILE_NAME = "privacy.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyRecord:
    """A guarantee and its limits. An infinite epsilon means that there is no guarantee.

    `training` is the separate guarantee of the weights that made this output, if they were trained privately.
    """

    epsilon: float
    delta: float
    adjacency: str
    unit: str
    mechanism: Mapping[str, Any]
    not_covered: tuple[str, ...]
    training: "PrivacyRecord | None" = None

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon)

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in dataclasses.asdict(self).items() if name != "training"}
        training = {"training": self.training.to_dict()} if self.training else {}
        return {"format_version": FORMAT_VERSION, "private": self.private, **own, **training}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], *, source: Path) -> "PrivacyRecord":
        """Parses a stored record. `source` is named if the record is damaged or too new."""
        name = f"the privacy record of {source}"
        formats.check_version(stored.get("format_version"), FORMAT_VERSION, source=name)
        with formats.parsing(name):
            return cls(
                epsilon=float(stored["epsilon"]) if stored["private"] else math.inf,
                delta=float(stored["delta"]),
                adjacency=stored["adjacency"],
                unit=stored["unit"],
                mechanism=dict(stored["mechanism"]),
                not_covered=tuple(stored["not_covered"]),
                training=cls.of_training(stored, source=source),
            )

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
            f"Certified: epsilon {terminal.rounded_up(self.epsilon)}, delta {self.delta:g}, per {self.unit}."
        )
