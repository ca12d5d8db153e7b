"""The receiver's half of a model, which reads a release and nothing else."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from _dp_io import checkpoints, files
from accounting import _checks
from nvdp_jax import _stored
from nvdp_jax._network import Head, head_shapes
from nvdp_jax._posterior import Sample
from nvdp_jax._release_file import Release

FOLDER = "receiver"
_SETTINGS = "receiver.json"
_FORMAT_VERSION = 1
_TASK = "classification"
_ROWS_PER_BATCH = 4096


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Receiver:
    """Classifies the releases of one model. Get one from `Receiver.load` or `Model.receiver`.

    Attributes:
        model_id: The random, public name of the model.
        labels: The classes, spelled as in the training data.
    """

    model_id: str
    labels: tuple[str, ...]
    _row_shape: tuple[int, int]
    _variables: Any = dataclasses.field(repr=False)

    def probabilities(self, release: Release) -> np.ndarray:
        """[N, classes], in the order of `labels`. A release made by another model raises ValueError."""
        if release.model_id != self.model_id:
            raise ValueError(
                f"the release was made by another model (id {release.model_id}) than this one "
                f"(id {self.model_id}); use the receiver folder of the model that made it"
            )
        if (shape := release.sample.z.shape[1:]) != self._row_shape:
            raise ValueError(f"the release has rows of shape {shape}, but its model makes {self._row_shape}")
        head, result = Head(len(self.labels)), np.empty((len(release), len(self.labels)), np.float32)
        for start in range(0, len(release), _ROWS_PER_BATCH):
            rows = slice(start, start + _ROWS_PER_BATCH)
            part = jax.tree.map(lambda field, rows=rows: np.asarray(field)[rows], release.sample)
            result[rows] = _probabilities(head, self._variables, part)
        return result

    def predict(self, release: Release) -> list[str]:
        """The likeliest label of each row."""
        return [self.labels[index] for index in self.probabilities(release).argmax(axis=1)]

    def save(self, folder: str | Path) -> None:
        """Writes a new folder."""
        slots, dim = self._row_shape
        settings = {
            "model_id": self.model_id,
            "task": _TASK,
            "labels": self.labels,
            "slots": slots,
            "dim": dim,
        }
        with files.staged(Path(folder)) as draft:
            draft.mkdir()
            files.write_json(draft / _SETTINGS, {"format_version": _FORMAT_VERSION, **settings})
            _stored.write_variables(draft / checkpoints.WEIGHTS, self._variables)

    @classmethod
    def load(cls, folder: str | Path) -> "Receiver":
        """Reads a model's folder, or a copy of its `receiver` folder alone."""
        folder = Path(folder)
        if not folder.is_dir():
            raise FileNotFoundError(f"model {folder} does not exist or is not a folder")
        if (folder / FOLDER).is_dir():
            folder /= FOLDER
        stored = files.read_json(path := folder / _SETTINGS)
        _stored.check_version(stored.get("format_version"), _FORMAT_VERSION, source=path)
        with _stored.parsing(path):
            if stored["task"] != _TASK:
                raise ValueError(f"unknown task {stored['task']!r}")
            model_id, labels = _stored.text(stored, "model_id"), _stored.texts(stored, "labels")
            slots, dim = (_checks.integer(key, stored[key]) for key in ("slots", "dim"))
        like = head_shapes(len(labels), slots=slots, dim=dim)
        variables = _stored.read_variables(folder / checkpoints.WEIGHTS, like)
        return cls(model_id=model_id, labels=labels, _row_shape=(slots, dim), _variables=variables)


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(head: Head, variables: Any, sample: Sample) -> jax.Array:
    logits: Any = head.apply(variables, sample)
    return jax.nn.softmax(logits)
