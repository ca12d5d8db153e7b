"""Passing records through an adapter, in batches of one fixed size."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from _dp_nn.local_devices import LocalDevices
from tta_jax._commands import predicting
from tta_jax._commands.predicting import Prediction
from tta_jax._core import per_person_step
from tta_jax._core.adapter import Adapter, AdapterState
from tta_jax._core.parameters import PyTree
from tta_jax._images import batching
from tta_jax._images.image_set import Record
from tta_jax._images.stored import StoredImage
from tta_jax._restarts import snapshots
from tta_jax._restarts.journal import Arrays
from tta_jax.models._classifier import Classifier


@dataclasses.dataclass(frozen=True)
class AdaptLoop:
    """Adapts to a stream of records. Their order alone decides each one's batch, and its slot in it."""

    adapter: Adapter
    classifier: Classifier
    params: PyTree  # the classifier's, in the precision to compute with
    batch_size: int  # in records
    window: int  # the stream is padded to a multiple of this many batches
    predictions: list[Prediction] = dataclasses.field(default_factory=list)  # filled as the stream passes
    saved: Arrays = dataclasses.field(default_factory=dict)  # the state to carry on from, if there is one
    after_batch: Callable[[AdapterState, int], None] = lambda *_: None  # gets the number of slots so far

    def over_images(self, records: Sequence[Record]) -> AdapterState:
        """The last state, after a stream in which each record is one image."""
        devices, step = LocalDevices(self.batch_size), jax.jit(self.adapter.step)
        params, state = devices.copy(self._start())
        groups = batching.cut(records, self.batch_size, self.window)
        batches = batching.read(list(map(_paths, groups)), self.classifier, self.batch_size, "Adapting")
        for count, (group, batch) in enumerate(zip(groups, batches, strict=True), 1):
            pixels, mask = devices.split((batch.pixels, batch.readable & self._admitted(group)))
            state, logits = step(params, state, pixels, mask)
            self._predict(_paths(group), batch.readable, logits)
            self.after_batch(state, count * self.batch_size)
        return state

    def over_people(self, people: Sequence[Record]) -> AdapterState:
        """The last state, after a stream of people. A batch's images pass through the model in chunks."""
        lanes = min(batching.microbatch_size(self.classifier), self.batch_size)
        by_person = per_person_step.ByPerson(self.adapter, self.batch_size, lanes)
        devices, add, finish = LocalDevices(lanes), jax.jit(by_person.add), jax.jit(by_person.finish)
        params, state = devices.copy(self._start())
        empty = devices.copy(by_person.start(state))
        groups = batching.cut(people, self.batch_size, self.window)
        layouts = [
            list(per_person_step.chunks([len(person.paths) for person in group], lanes)) for group in groups
        ]
        paths_by_chunk = [
            _paths_in_chunk(group, places)
            for group, layout in zip(groups, layouts, strict=True)
            for places in layout
        ]
        chunks = batching.read(paths_by_chunk, self.classifier, lanes, "Adapting")
        for count, (group, layout) in enumerate(zip(groups, layouts, strict=True), 1):
            pending, admitted = empty, self._admitted(group)
            readable_of: dict[StoredImage | None, bool] = {}
            logits_of: dict[StoredImage | None, np.ndarray] = {}
            for places in layout:
                chunk = next(chunks)
                pixels, mask = devices.split((chunk.pixels, chunk.readable & admitted[places.slot]))
                pending, logits = add(params, state, pending, pixels, places, mask)
                readable_of.update(zip(chunk.paths, chunk.readable, strict=True))
                logits_of.update(zip(chunk.paths, np.asarray(logits), strict=True))
            state = finish(params, state, pending)
            if paths := _paths(group):
                readable = np.array([readable_of[path] for path in paths])
                self._predict(paths, readable, np.array([logits_of[path] for path in paths]))
            self.after_batch(state, count * self.batch_size)
        next(chunks, None)  # ends the progress bar
        return state

    def _start(self) -> tuple[Any, AdapterState]:
        """The parameters to compute with, and the first state."""
        return self.params, snapshots.restored(self.adapter.init(self.classifier.params), self.saved)

    def _predict(self, paths: Sequence[StoredImage], readable: np.ndarray, logits: Any) -> None:
        self.predictions.extend(
            predicting.from_logits([path.name for path in paths], readable, logits, self.classifier)
        )

    def _admitted(self, group: Sequence[Record]) -> np.ndarray:
        """bool[batch_size]: the slots to learn from. Padding is False."""
        admitted = np.zeros(self.batch_size, bool)
        admitted[: len(group)] = [record.admitted for record in group]
        return admitted


def _paths(records: Sequence[Record]) -> list[StoredImage]:
    return [path for record in records for path in record.paths]


def _paths_in_chunk(people: Sequence[Record], places: per_person_step.Places) -> list[StoredImage | None]:
    """The image in each lane of a chunk; None for an idle lane."""
    lanes = zip(places.slot, places.image, strict=True)
    return [people[slot].paths[image] if slot >= 0 else None for slot, image in lanes]
