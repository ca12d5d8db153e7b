"""The privacy record that travels with every output: `privacy.json`, or a release's metadata."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from _dp_io import files, formats, messages

FILE_NAME = "privacy.json"
FORMAT_VERSION = 1


class Link(NamedTuple):
    """One run in a chain of adaptations, each of which started from the model of the one before."""

    run_id: str | None
    noise_multiplier: float
    new_records: bool  # it used no record that an earlier run had used


class Shuffled(NamedTuple):
    """The guarantee of a whole release whose rows are in a secret, uniformly random order."""

    epsilon: float
    delta: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyRecord:
    """A guarantee and its limits. An infinite epsilon means that there is no guarantee.

    Attributes:
        epsilon: With `delta`, the (epsilon, delta) differential privacy of the output.
        adjacency: How two neighbouring data sets differ, such as "replace_one".
        unit: What is protected: an "image", a "row" or a "person".
        mechanism: The name and settings of the noise; for a chain, those of its last run.
        not_covered: What the guarantee does not protect, in plain words.
        training: The separate guarantee of the weights that made the output, if they were trained privately.
        run_id: The random name under which a ledger was charged for the output.
        chain: The adaptations that `epsilon` covers, oldest first, if there are several.
        shuffled: The further guarantee of a shuffled release. `epsilon` stays that of one row on its own.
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
    shuffled: Shuffled | None = None

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon)

    def to_dict(self) -> dict[str, Any]:
        """The record as it is stored. `training`, `run_id`, `chain` and `shuffled` are left out if empty."""
        stored = {"format_version": FORMAT_VERSION, "private": self.private, **dataclasses.asdict(self)}
        stored["training"] = None if self.training is None else self.training.to_dict()
        stored["chain"] = [link._asdict() for link in self.chain]
        stored["shuffled"] = None if self.shuffled is None else self.shuffled._asdict()
        for name in ("training", "run_id", "chain", "shuffled"):
            if not stored[name]:
                del stored[name]
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], *, source: Path) -> "PrivacyRecord":
        """Parses a stored record. `source` is named if the record is damaged or too new."""
        name = f"the privacy record of {source}"
        formats.check_version(stored.get("format_version"), FORMAT_VERSION, source=name)
        with formats.parsing(name):
            epsilon = stored["epsilon"] if stored["private"] else math.inf  # JSON stores infinity as null
            links = map(dict, stored.get("chain", ()))
            chain = [(link.get("run_id"), link["noise_multiplier"], link["new_records"]) for link in links]
            fields = {**stored, "epsilon": epsilon, "training": None, "chain": chain}
            if "shuffled" in stored:
                shuffled = formats.decode(stored["shuffled"], dict, source=name)
                fields["shuffled"] = (shuffled["epsilon"], shuffled["delta"])
            record = formats.decode(fields, cls, source=name)
            if not (record.epsilon >= 0 and 0 <= record.delta < 1):
                raise ValueError(f"epsilon {record.epsilon} with delta {record.delta} is no guarantee")
            record._check_shuffled()
            return dataclasses.replace(record, training=cls.of_training(stored, source=source))

    def _check_shuffled(self) -> None:
        if self.shuffled is None:
            return
        if not self.private or self.delta != 0:
            raise ValueError("only rows with a finite epsilon and delta 0 can have a shuffled guarantee")
        epsilon, delta = self.shuffled
        if not (0 <= epsilon <= self.epsilon and 0 < delta < 1):
            raise ValueError(
                f"shuffling rows of epsilon {self.epsilon} cannot give epsilon {epsilon} with delta {delta}"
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
        """The guarantee as one line of text."""
        if not self.private:
            return "NOT PRIVATE: this output has no privacy guarantee."
        own = f"Certified: {_figures(self.epsilon, self.delta)}, per {self.unit}."
        if self.shuffled is None:
            return own
        return f"{own} Shuffled, while the order stays secret: {_figures(*self.shuffled)}."


def _figures(epsilon: float, delta: float) -> str:
    return f"epsilon {messages.rounded_up(epsilon)}, delta {delta:g}"
