"""The receiver's half of a model, which reads a release and nothing else."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special

from _dp_io import checkpoints, files, formats, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import tensor_map
from nvdp_jax import _tasks
from nvdp_jax._divergences.pairwise import blocks
from nvdp_jax._estimators.class_shares import Counter
from nvdp_jax._model import stored_settings
from nvdp_jax._model.release_file import Release
from nvdp_jax._networks.pooling import Head, LinearHead, head_shapes
from nvdp_jax._privacy.posteriors import Sample

FOLDER = "receiver"
_COUNTERS = "counters.safetensors"
_VALUES_PER_BATCH = 2**20
NO_HEAD = "a task-agnostic model has no head; give one from `nvdp fit` as --model, or as --receiver"

Predictions = list[Any] | dict[str, list[Any]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Receiver:
    """Predicts from the releases of one model. Get one from `Receiver.load`, `Model.receiver` or `fit`.

    A release made by another model raises ValueError.

    Attributes:
        model_id: The random, public name of the model.
        clean_inputs: Whether it was fitted for vectors without noise, as `Model.classify` gives it.
    """

    model_id: str
    _task: _tasks.Task
    _row_shape: tuple[int, int]
    _variables: Any = dataclasses.field(repr=False)
    clean_inputs: bool = False
    _linear: bool = False
    # For `count`, by the task's place. Only a model's own receiver has any.
    _counters: Mapping[int, Counter] = dataclasses.field(default_factory=dict, repr=False)
    _label_column: str | tuple[str, ...] | None = None  # of a receiver's own labels
    _privacy: PrivacyRecord | None = None  # of a head that `fit` has just returned

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, spelled as in the training data. Empty for regression and for several tasks."""
        return self._task.labels if isinstance(self._task, _tasks.Classes) else ()

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The least and greatest score that it predicts. None for classification."""
        return (self._task.low, self._task.high) if isinstance(self._task, _tasks.Scores) else None

    @property
    def tasks(self) -> dict[str, "Receiver"]:
        """A receiver for each of several tasks, by its label column's name. Empty for one task."""
        if not isinstance(task := self._task, _tasks.Several):
            return {}
        each = zip(task.names, task.tasks, _tasks.spans(task.widths), strict=True)
        return {
            name: dataclasses.replace(
                self,
                _task=one,
                _variables=_only_outputs(self._variables, outputs),
                _counters={0: self._counters[place]} if place in self._counters else {},
                _label_column=name,
            )
            for place, (name, one, outputs) in enumerate(each)
        }

    @property
    def _answers(self) -> np.ndarray | None:
        """The places in a row that the head of randomised response reads. None for any other head."""
        if not self._linear or self.clean_inputs:
            return None
        return np.flatnonzero(np.any(np.asarray(self._variables["params"]["logits"]["kernel"]), axis=1))

    def probabilities(self, release: Release) -> np.ndarray:
        """[N, classes], in the order of `labels`."""
        if self.tasks:
            raise ValueError(
                f"this receiver has several tasks; choose one of {list(self.tasks)} from `tasks`"
            )
        if not self.labels:
            raise ValueError("this receiver predicts scores, which have no probabilities; use predict")
        return special.softmax(self._outputs(self._checked(release)), axis=1)

    def predict(self, release: Release) -> Predictions:
        """The likeliest label of each row, or its expected score. Several tasks give a list for each name."""
        return self._task.predictions(self._outputs(self._checked(release)))

    def _checked(self, release: Release) -> Sample:
        self._require_model(release.model_id)
        if (shape := release.sample.z.shape[1:]) != self._row_shape:
            raise ValueError(f"the release has rows of shape {shape}, but its model makes {self._row_shape}")
        if self.clean_inputs and release.privacy.mechanism["name"] != "none":
            messages.warn("this head is for clean inputs, and is far too confident on a noisy release")
        return release.sample

    def _require_model(self, model_id: str) -> None:
        if model_id != self.model_id:
            raise ValueError(
                f"the release is made by another model (id {model_id}) than this receiver's "
                f"(id {self.model_id}); use a receiver of the model that makes it"
            )

    def _outputs(self, sample: Sample) -> np.ndarray:
        head, sample = _head(self._task, linear=self._linear), jax.tree.map(np.asarray, sample)
        rows, slots, dim = sample.z.shape
        outputs = np.empty((rows, head.outputs), np.float32)
        for part in blocks(rows, max(1, _VALUES_PER_BATCH // (slots * dim))):
            outputs[part] = _apply(head, self._variables, jax.tree.map(operator.itemgetter(part), sample))
        return outputs

    def save(self, folder: str | Path) -> None:
        """Writes a new folder."""
        slots, dim = self._row_shape
        settings = stored_settings.ReceiverSettings(
            model_id=self.model_id,
            slots=slots,
            dim=dim,
            label_column=self._label_column,
            linear=self._linear,
            clean_inputs=self.clean_inputs,
        )
        with files.staged(Path(folder)) as draft:
            draft.mkdir()
            stored_settings.write(draft / stored_settings.RECEIVER_FILE, settings, _tasks.to_dict(self._task))
            tensor_map.write_variables(draft / checkpoints.WEIGHTS, self._variables)
            if self._counters:
                tensor_map.write_variables(draft / _COUNTERS, _named_fields(self._counters))
            if self._privacy:
                self._privacy.write(draft)

    @classmethod
    def load(cls, folder: str | Path) -> "Receiver":
        """Reads a model's folder, a copy of its `receiver` folder alone, or what `nvdp fit` wrote."""
        folder = Path(folder)
        if not folder.is_dir():
            raise FileNotFoundError(f"model {folder} does not exist or is not a folder")
        if is_task_agnostic(folder):
            raise FileNotFoundError(f"{folder} has no {FOLDER} folder: {NO_HEAD}")
        if (folder / FOLDER).is_dir():
            folder /= FOLDER
        stored = stored_settings.read(path := folder / stored_settings.RECEIVER_FILE)
        settings = formats.decode(stored, stored_settings.ReceiverSettings, source=path)
        task = _tasks.from_dict(stored, source=path)
        like = head_shapes(_head(task, linear=settings.linear), slots=settings.slots, dim=settings.dim)
        return cls(
            model_id=settings.model_id,
            _task=task,
            _row_shape=(settings.slots, settings.dim),
            _variables=tensor_map.read_variables(folder / checkpoints.WEIGHTS, like),
            clean_inputs=settings.clean_inputs,
            _linear=settings.linear,
            _counters=_read_counters(folder / _COUNTERS, settings, task),
            _label_column=settings.label_column,
        )


def is_task_agnostic(folder: Path) -> bool:
    """Whether this is a model's folder that has no receiver."""
    return (folder / stored_settings.MODEL_FILE).is_file() and not (folder / FOLDER).is_dir()


def _head(task: _tasks.Task, *, linear: bool) -> Head | LinearHead:
    return LinearHead(task.outputs) if linear else Head(task.outputs)


@functools.partial(jax.jit, static_argnums=0)
def _apply(head: Head | LinearHead, variables: Any, sample: Sample) -> Any:
    return head.apply(variables, sample)


def _only_outputs(variables: Any, outputs: slice) -> Any:
    """The variables of a head whose last layer keeps only these outputs."""
    params = variables["params"]
    return {"params": {**params, "logits": jax.tree.map(lambda leaf: leaf[..., outputs], params["logits"])}}


def _named_fields(counters: Mapping[int, Counter]) -> Any:
    return {str(place): counter._asdict() for place, counter in counters.items()}


def _read_counters(
    path: Path, settings: stored_settings.ReceiverSettings, task: _tasks.Task
) -> dict[int, Counter]:
    """Those that the file holds. A task has none if its vectors do not tell its classes apart."""
    if not path.exists():  # only a model's own receiver has the file
        return {}
    counted = {name.partition("/")[0] for name in checkpoints.read_tensors(path)[0]}
    size, classes = settings.slots * settings.dim, [each.outputs for each in _tasks.each_task(task)]
    like = {
        place: Counter(np.zeros((size, count)), np.zeros(count), np.zeros((count, count)))
        for place, count in enumerate(classes)
        if str(place) in counted
    }
    stored = tensor_map.read_variables(path, _named_fields(like))
    return {place: Counter(**jax.device_get(stored[str(place)])) for place in like}
