"""The receiver's half of a model, which reads a release and nothing else."""

import dataclasses
import operator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special

from _dp_io import checkpoints, files, formats
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import tensor_map
from nvdp_jax import _tasks
from nvdp_jax._divergences.pairwise import blocks
from nvdp_jax._model import stored_settings
from nvdp_jax._model.release_file import Release
from nvdp_jax._networks.pooling import Head, head_shapes
from nvdp_jax._privacy.posteriors import Sample

FOLDER = "receiver"
_VALUES_PER_BATCH = 2**20
NO_HEAD = "a task-agnostic model has no head; give one from `nvdp fit` as --model, or to evaluate --receiver"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Receiver:
    """Predicts from the releases of one model. Get one from `Receiver.load`, `Model.receiver` or `fit`.

    A release made by another model raises ValueError.

    Attributes:
        model_id: The random, public name of the model.
    """

    model_id: str
    _task: _tasks.Task
    _row_shape: tuple[int, int]
    _variables: Any = dataclasses.field(repr=False)
    _label_column: str | None = None  # of a receiver's own labels
    _privacy: PrivacyRecord | None = None  # of a head that `fit` has just returned

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, spelled as in the training data. Empty for regression."""
        return self._task.labels if isinstance(self._task, _tasks.Classes) else ()

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The least and greatest score that it predicts. None for classification."""
        return (self._task.low, self._task.high) if isinstance(self._task, _tasks.Scores) else None

    def probabilities(self, release: Release) -> np.ndarray:
        """[N, classes], in the order of `labels`."""
        if not self.labels:
            raise ValueError("this receiver predicts scores, which have no probabilities; use predict")
        return special.softmax(self._outputs(self._checked(release)), axis=1)

    def predict(self, release: Release) -> list[str] | list[float]:
        """The likeliest label of each row, or its expected score."""
        return self._task.predictions(self._outputs(self._checked(release)))

    def _checked(self, release: Release) -> Sample:
        self._require_model(release.model_id)
        if (shape := release.sample.z.shape[1:]) != self._row_shape:
            raise ValueError(f"the release has rows of shape {shape}, but its model makes {self._row_shape}")
        return release.sample

    def _require_model(self, model_id: str) -> None:
        if model_id != self.model_id:
            raise ValueError(
                f"the release is made by another model (id {model_id}) than this receiver's "
                f"(id {self.model_id}); use a receiver of the model that makes it"
            )

    def _outputs(self, sample: Sample) -> np.ndarray:
        head, sample = Head(self._task.outputs), jax.tree.map(np.asarray, sample)
        rows, slots, dim = sample.z.shape
        outputs = np.empty((rows, head.outputs), np.float32)
        for part in blocks(rows, max(1, _VALUES_PER_BATCH // (slots * dim))):
            outputs[part] = _apply(head, self._variables, jax.tree.map(operator.itemgetter(part), sample))
        return outputs

    def save(self, folder: str | Path) -> None:
        """Writes a new folder."""
        slots, dim = self._row_shape
        settings = stored_settings.ReceiverSettings(
            model_id=self.model_id, slots=slots, dim=dim, label_column=self._label_column
        )
        with files.staged(Path(folder)) as draft:
            draft.mkdir()
            stored_settings.write(draft / stored_settings.RECEIVER_FILE, settings, _tasks.to_dict(self._task))
            tensor_map.write_variables(draft / checkpoints.WEIGHTS, self._variables)
            if self._privacy:
                self._privacy.write(draft)

    @classmethod
    def load(cls, folder: str | Path) -> "Receiver":
        """Reads a model's folder, a copy of its `receiver` folder alone, or what `nvdp fit` wrote."""
        folder = Path(folder)
        if not folder.is_dir():
            raise FileNotFoundError(f"model {folder} does not exist or is not a folder")
        if (folder / FOLDER).is_dir():
            folder /= FOLDER
        elif (folder / stored_settings.MODEL_FILE).is_file():
            raise FileNotFoundError(f"{folder} has no {FOLDER} folder: {NO_HEAD}")
        stored = stored_settings.read(path := folder / stored_settings.RECEIVER_FILE)
        settings = formats.decode(stored, stored_settings.ReceiverSettings, source=path)
        task = _tasks.from_dict(stored, source=path)
        like = head_shapes(task.outputs, slots=settings.slots, dim=settings.dim)
        return cls(
            model_id=settings.model_id,
            _task=task,
            _row_shape=(settings.slots, settings.dim),
            _variables=tensor_map.read_variables(folder / checkpoints.WEIGHTS, like),
            _label_column=settings.label_column,
        )


_apply = jax.jit(Head.apply, static_argnums=0)
