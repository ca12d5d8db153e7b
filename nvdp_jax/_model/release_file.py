"""The file that goes from the owner of the data to the receiver."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np

from _dp_io import checkpoints, files, formats
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import paid_for
from nvdp_jax import _tasks
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._privacy.randomised_response import LabelNoise

_FORMAT_VERSION = 1


class _Metadata(msgspec.Struct):
    """A release's safetensors metadata, where every value is text, with its two JSON values parsed."""

    model_id: str
    privacy: dict[str, Any]
    labels: dict[str, Any] | None = None  # a task's keys, and "epsilon"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Release:
    """Noisy vectors, one row for each input row and in the same order.

    Attributes:
        sample: z[N, K, d], and log_pi[N, K] or None.
        privacy: The guarantee for each row, and what it does not cover.
        model_id: The random, public name of the model that made it.
        labels: Each row's randomised label, as the index of its class or of its bin of scores; or None.
    """

    sample: Sample
    privacy: PrivacyRecord
    model_id: str
    labels: np.ndarray | None = None
    _label_noise: LabelNoise | None = None

    def __len__(self) -> int:
        return len(self.sample.z)

    def save(self, path: str | Path) -> None:
        """Writes a new safetensors file."""
        tensors = {name: field for name, field in self.sample._asdict().items() if field is not None}
        metadata = {
            "format_version": str(_FORMAT_VERSION),
            "model_id": self.model_id,
            "privacy": files.to_json(self.privacy.to_dict()),
        }
        if self.labels is not None and (noise := self._label_noise):
            tensors["labels"] = self.labels
            metadata["labels"] = files.to_json({**_tasks.to_dict(noise.task), "epsilon": noise.epsilon})
        with paid_for(self.privacy), files.staged(Path(path)) as draft:
            checkpoints.write_tensors(draft, tensors, metadata)

    @classmethod
    def load(cls, path: str | Path) -> "Release":
        """Reads a release. One that is damaged or too new raises ValueError."""
        path = Path(path)
        tensors, metadata = checkpoints.read_tensors(path, logarithms=["log_pi"])
        if "format_version" not in metadata:
            raise ValueError(f"{path} is not a release made by `nvdp release`")
        formats.check_version(metadata["format_version"], _FORMAT_VERSION, source=path)
        with formats.parsing(path):
            parsed: dict[str, Any] = {
                key: json.loads(metadata[key]) for key in ("privacy", "labels") if key in metadata
            }
        stored = formats.decode(metadata | parsed, _Metadata, source=path)
        with formats.parsing(path):
            noise = None
            if stored.labels is not None:
                noise = LabelNoise(_tasks.from_dict(stored.labels, source=path), stored.labels["epsilon"])
            sample = _checked_sample(tensors["z"], tensors.get("log_pi"))
            labels = _checked_labels(tensors["labels"], len(sample.z), noise.answers) if noise else None
        privacy = PrivacyRecord.from_dict(stored.privacy, source=path)
        return cls(
            sample=sample, privacy=privacy, model_id=stored.model_id, labels=labels, _label_noise=noise
        )


def _checked_sample(z: np.ndarray, log_pi: np.ndarray | None) -> Sample:
    if z.ndim != 3 or (log_pi is not None and log_pi.shape != z.shape[:2]):
        raise ValueError("it should hold z[N, K, d], and optionally log_pi[N, K]")
    # The papers' model gives padding a log weight of -inf, so only each row's greatest must be finite.
    if not np.isfinite(z).all() or (log_pi is not None and not np.isfinite(log_pi.max(axis=1)).all()):
        raise ValueError("it holds values that are not finite")
    return Sample(jnp.asarray(z), None if log_pi is None else jnp.asarray(log_pi))


def _checked_labels(labels: np.ndarray, rows: int, answers: int) -> np.ndarray:
    if labels.dtype.kind != "i" or labels.shape != (rows,) or not np.all((labels >= 0) & (labels < answers)):
        raise ValueError(f"its labels should be {rows} whole numbers under {answers}")
    return labels
