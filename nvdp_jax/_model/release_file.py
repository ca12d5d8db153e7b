"""The file that goes from the owner of the data to the receiver."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from _dp_io import checkpoints, files, formats
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import paid_for
from nvdp_jax import _tasks
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._privacy.randomised_response import LabelNoise

_FORMAT_VERSION = 1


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
            metadata["labels"] = files.to_json({**noise.task.to_dict(), "epsilon": noise.epsilon})
        with paid_for(self.privacy), files.staged(Path(path)) as draft:
            checkpoints.write_tensors(draft, tensors, metadata)

    @classmethod
    def load(cls, path: str | Path) -> "Release":
        """Reads a release. One that is damaged or too new raises ValueError."""
        path = Path(path)
        tensors, metadata = checkpoints.read_tensors(path)
        if "format_version" not in metadata:
            raise ValueError(f"{path} is not a release made by `nvdp release`")
        formats.check_version(metadata["format_version"], _FORMAT_VERSION, source=path)
        with formats.parsing(path):
            z, log_pi, model_id = tensors["z"], tensors.get("log_pi"), metadata["model_id"]
            record = dict(json.loads(metadata["privacy"]))
            if z.ndim != 3 or (log_pi is not None and log_pi.shape != z.shape[:2]):
                raise ValueError("it should hold z[N, K, d], and optionally log_pi[N, K]")
            # The papers' model gives padding a weight of 0.
            if not np.isfinite(z).all() or (log_pi is not None and not np.isfinite(log_pi.max(axis=1)).all()):
                raise ValueError("it holds values that are not finite")
            labels = noise = None
            if "labels" in metadata:
                labels, stored = tensors["labels"], json.loads(metadata["labels"])
                noise = LabelNoise(_tasks.from_dict(stored), stored["epsilon"])
                whole = labels.dtype.kind == "i" and labels.shape == z.shape[:1]
                if not (whole and np.all((labels >= 0) & (labels < noise.answers))):
                    raise ValueError(f"its labels should be {len(z)} whole numbers under {noise.answers}")
        sample = Sample(jnp.asarray(z), None if log_pi is None else jnp.asarray(log_pi))
        privacy = PrivacyRecord.from_dict(record, source=path)
        return cls(sample=sample, privacy=privacy, model_id=model_id, labels=labels, _label_noise=noise)
