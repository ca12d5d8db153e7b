"""The file that goes from the owner of the data to the receiver."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np

from _dp_io import checkpoints, files, formats
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import paid_for
from nvdp_jax import _tasks
from nvdp_jax._privacy.label_noise import LabelNoise
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._published import paper_networks

# Version 2 has shuffled rows and several label columns. A release without these is written as version 1,
# since its receiver may have an older dp-jax than its owner.
_NEWEST_VERSION = 2


class _Metadata(msgspec.Struct):
    """A release's safetensors metadata, where every value is text, with its JSON values parsed."""

    model_id: str
    privacy: dict[str, Any]
    labels: dict[str, Any] | None = None  # a task's keys, and "epsilon"
    shuffled: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Release:
    """Noisy vectors, one row for each input row, and in the same order unless they are shuffled.

    Attributes:
        sample: z[N, K, d], and log_pi[N, K] or None.
        privacy: The guarantee for each row, and what it does not cover.
        model_id: The random, public name of the model that made it.
        labels: Each row's randomised label, as the index of its class or of its bin of scores; or None.
            With several label columns it is [N, columns].
        shuffled: Whether the rows are in a secret order.
    """

    sample: Sample
    privacy: PrivacyRecord
    model_id: str
    labels: np.ndarray | None = None
    _label_noise: LabelNoise | None = None
    shuffled: bool = False
    _covariance: np.ndarray | None = None  # of a projection's training rows, without noise

    def __len__(self) -> int:
        return len(self.sample.z)

    @property
    def _mechanism(self) -> Mechanism:
        """The noise that its rows were drawn with."""
        if self.privacy.mechanism["name"] in paper_networks.NAMES:
            raise ValueError("a published model's release has no vectors of a fixed meaning to average")
        with formats.parsing("the release's privacy record"):
            return Mechanism.from_dict(self.privacy.mechanism)

    def save(self, path: str | Path) -> None:
        """Writes a new safetensors file."""
        tensors = {name: field for name, field in self.sample._asdict().items() if field is not None}
        newest = self.shuffled or (self.labels is not None and self.labels.ndim > 1)
        metadata = {
            "format_version": str(_NEWEST_VERSION if newest else 1),
            "model_id": self.model_id,
            "privacy": files.to_json(self.privacy.to_dict()),
        }
        if self.labels is not None and (noise := self._label_noise):
            tensors["labels"] = self.labels
            metadata["labels"] = files.to_json({**_tasks.to_dict(noise.task), "epsilon": noise.epsilon})
        if self.shuffled:
            metadata["shuffled"] = "true"
        if self._covariance is not None:
            tensors["covariance"] = self._covariance
        with paid_for(self.privacy), files.staged(Path(path)) as draft:
            checkpoints.write_tensors(draft, tensors, metadata)

    @classmethod
    def load(cls, path: str | Path) -> "Release":
        """Reads a release. One that is damaged or too new raises ValueError."""
        path = Path(path)
        tensors, metadata = checkpoints.read_tensors(path, logarithms=["log_pi"])
        if "format_version" not in metadata:
            raise ValueError(f"{path} is not a release made by `nvdp release`")
        formats.check_version(metadata["format_version"], _NEWEST_VERSION, source=path)
        with formats.parsing(path):
            parsed: dict[str, Any] = {
                key: json.loads(metadata[key]) for key in ("privacy", "labels", "shuffled") if key in metadata
            }
        stored = formats.decode(metadata | parsed, _Metadata, source=path)
        with formats.parsing(path):
            noise = None
            if stored.labels is not None:
                noise = LabelNoise(_tasks.from_dict(stored.labels, source=path), stored.labels["epsilon"])
            sample = _checked_sample(tensors["z"], tensors.get("log_pi"))
            labels = _checked_labels(tensors["labels"], len(sample.z), noise) if noise else None
            covariance, size = tensors.get("covariance"), math.prod(sample.z.shape[1:])
            if covariance is not None and covariance.shape != (size, size):
                raise ValueError(f"its covariance should be {size} by {size}")
        privacy = PrivacyRecord.from_dict(stored.privacy, source=path)
        return cls(
            sample=sample,
            privacy=privacy,
            model_id=stored.model_id,
            labels=labels,
            shuffled=stored.shuffled,
            _label_noise=noise,
            _covariance=covariance,
        )


def _checked_sample(z: np.ndarray, log_pi: np.ndarray | None) -> Sample:
    if z.ndim != 3 or (log_pi is not None and log_pi.shape != z.shape[:2]):
        raise ValueError("it should hold z[N, K, d], and optionally log_pi[N, K]")
    # The papers' model gives padding a log weight of -inf, so only each row's greatest must be finite.
    if not np.isfinite(z).all() or (log_pi is not None and not np.isfinite(log_pi.max(axis=1)).all()):
        raise ValueError("it holds values that are not finite")
    return Sample(jnp.asarray(z), None if log_pi is None else jnp.asarray(log_pi))


def _checked_labels(labels: np.ndarray, rows: int, noise: LabelNoise) -> np.ndarray:
    answers = np.squeeze([column.answers for column in noise.columns])
    shape = (rows, *answers.shape)
    if labels.dtype.kind != "i" or labels.shape != shape or not np.all((labels >= 0) & (labels < answers)):
        raise ValueError(f"its labels should be {rows} whole numbers under {answers}")
    return labels
