"""Passing a folder's records through an adapter, in batches of one fixed size."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from _dp_nn.local_devices import LocalDevices
from tta_jax._core import per_person_step
from tta_jax._core.adapter import Adapter, AdapterState
from tta_jax._images import batching
from tta_jax._images.discovery import Record
from tta_jax.models._classifier import Classifier

PyTree = Any


class Stream(NamedTuple):
    """Both methods return the last state. Nothing but the records' order decides who has which slot."""

    adapter: Adapter
    classifier: Classifier
    params: PyTree  # the classifier's, in the precision to compute with
    size: int  # records in a batch
    window: int  # the stream is padded to a multiple of this many batches
    observe: Callable[[Sequence[Path], np.ndarray, Any], None]  # gets paths, which are readable, and logits

    def of_images(self, records: Sequence[Record]) -> AdapterState:
        devices, step = LocalDevices(self.size), jax.jit(self.adapter.step)
        params, state = devices.copy((self.params, self.adapter.init(self.classifier.params)))
        groups = batching.cut(records, self.size, self.window)
        batches = batching.read([_paths(group) for group in groups], self.classifier, self.size, "Adapting")
        for group, batch in zip(groups, batches, strict=True):
            state, logits = step(
                params, state, *devices.split((batch.pixels, batch.readable & self._admitted(group)))
            )
            self.observe(_paths(group), batch.readable, logits)
        return state

    def of_people(self, people: Sequence[Record]) -> AdapterState:
        lanes = min(batching.microbatch_size(self.classifier), self.size)
        by_person = per_person_step.ByPerson(self.adapter, self.size, lanes)
        devices, add, finish = LocalDevices(lanes), jax.jit(by_person.add), jax.jit(by_person.finish)
        params, state = devices.copy((self.params, self.adapter.init(self.classifier.params)))
        empty, groups = devices.copy(by_person.start(state)), batching.cut(people, self.size, self.window)
        layouts = [
            list(per_person_step.chunks([len(person.paths) for person in group], lanes)) for group in groups
        ]
        reads = [
            [group[slot].paths[image] if slot >= 0 else None for slot, image in zip(*places[:2], strict=True)]
            for group, layout in zip(groups, layouts, strict=True)
            for places in layout
        ]
        batches = batching.read(reads, self.classifier, lanes, "Adapting")
        for group, layout in zip(groups, layouts, strict=True):
            pending, admitted = empty, self._admitted(group)
            seen: dict[Path | None, tuple[bool, np.ndarray]] = {}
            for places in layout:
                batch = next(batches)
                pixels, mask = devices.split((batch.pixels, batch.readable & admitted[places.slot]))
                pending, logits = add(params, state, pending, pixels, places, mask)
                seen.update(
                    zip(batch.paths, zip(batch.readable, np.asarray(logits), strict=True), strict=True)
                )
            state = finish(params, state, pending)
            if paths := _paths(group):
                readable, logits = map(np.array, zip(*(seen[path] for path in paths), strict=True))
                self.observe(paths, readable, logits)
        next(batches, None)  # ends the progress bar
        return state

    def _admitted(self, group: Sequence[Record]) -> np.ndarray:
        return np.array([record.admitted for record in group] + [False] * (self.size - len(group)))


def _paths(records: Sequence[Record]) -> list[Path]:
    return [path for record in records for path in record.paths]
