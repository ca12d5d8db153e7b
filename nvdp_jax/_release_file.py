"""The file that goes from the owner of the texts to the receiver."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from _dp_io import checkpoints, files
from _dp_io.privacy import PrivacyRecord
from nvdp_jax import _stored
from nvdp_jax._posterior import Sample

_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Release:
    """Noisy vectors, one row for each input row and in the same order.

    Attributes:
        sample: z[N, K, d], and log_pi[N, K] or None.
        privacy: The guarantee for each row, and what it does not cover.
        model_id: The random, public name of the model that made it.
    """

    sample: Sample
    privacy: PrivacyRecord
    model_id: str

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
        with files.staged(Path(path)) as draft:
            checkpoints.write_tensors(draft, tensors, metadata)

    @classmethod
    def load(cls, path: str | Path) -> "Release":
        """Reads a release. One that is damaged or too new raises ValueError."""
        path = Path(path)
        tensors, metadata = checkpoints.read_tensors(path)
        if "format_version" not in metadata:
            raise ValueError(f"{path} is not a release made by `nvdp release`")
        _stored.check_version(metadata["format_version"], _FORMAT_VERSION, source=path)
        with _stored.parsing(path):
            z, log_pi, model_id = tensors["z"], tensors.get("log_pi"), metadata["model_id"]
            record = dict(json.loads(metadata["privacy"]))
            if z.ndim != 3 or (log_pi is not None and log_pi.shape != z.shape[:2]):
                raise ValueError("it should hold z[N, K, d], and optionally log_pi[N, K]")
            if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
                raise ValueError("it holds values that are not finite")
        sample = Sample(jnp.asarray(z), None if log_pi is None else jnp.asarray(log_pi))
        return cls(sample=sample, privacy=PrivacyRecord.from_dict(record, source=path), model_id=model_id)
