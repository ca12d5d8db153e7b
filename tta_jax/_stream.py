"""Passing a folder's records through an adapter, in batches of one fixed size."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dp_jax._local_devices import LocalDevices
from tta_jax import _images, _people
from tta_jax._adapter import Adapter, AdapterState
from tta_jax._records import Record
from tta_jax.models._classifier import Classifier

PyTree = Any


class Stream(NamedTuple):
    """Both methods return the last state. Nothing but the records' order decides who has which slot."""

    adapter: Adapter
    classifier: Classifier
    params: PyTree  # the classifier's, in the precision to compute with
    size: int  # records in a batch
    window: int  # the stream is padded to a multiple of this many batches
    observe: Callable[[_images.Batch, jax.Array], None]  # receives images and their logits

    def of_images(self, records: Sequence[Record]) -> AdapterState:
        devices, step = LocalDevices(self.size), jax.jit(self.adapter.step)
        params, state = devices.copy((self.params, self.adapter.init(self.classifier.params)))
        groups = _images.cut(records, self.size, self.window)
        batches = _images.read([_paths(group) for group in groups], self.classifier, self.size, "Adapting")
        for group, batch in zip(groups, batches, strict=True):
            state, logits = step(
                params, state, *devices.split((batch.pixels, batch.readable & self._admitted(group)))
            )
            self.observe(batch, logits)
        return state

    def of_people(self, people: Sequence[Record]) -> AdapterState:
        chunk, by_person = _images.microbatch_size(self.classifier), _people.ByPerson(self.adapter, self.size)
        devices, add, finish = LocalDevices(chunk), jax.jit(by_person.add), jax.jit(by_person.finish)
        params, state = devices.copy((self.params, self.adapter.init(self.classifier.params)))
        empty, groups = devices.copy(by_person.start(state)), _images.cut(people, self.size, self.window)
        reads = [part for group in groups for part in _images.cut(_paths(group), chunk)]
        batches = _images.read(reads, self.classifier, chunk, "Adapting")
        for group in groups:
            pending, admitted = empty, self._admitted(group)
            for places in _people.chunks([len(person.paths) for person in group], chunk):
                batch = next(batches)
                pixels, mask = devices.split((batch.pixels, batch.readable & admitted[places.slot]))
                pending, logits = add(params, state, pending, pixels, places, mask)
                self.observe(batch, logits)
            state = finish(params, state, pending)
        next(batches, None)  # ends the progress bar
        return state

    def _admitted(self, group: Sequence[Record]) -> np.ndarray:
        return np.array([record.admitted for record in group] + [False] * (self.size - len(group)))


def _paths(records: Sequence[Record]) -> list[Path]:
    return [path for record in records for path in record.paths]
