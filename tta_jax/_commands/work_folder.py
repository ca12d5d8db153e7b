"""`adapt --work`: what lets a killed run carry on. docs/methods/restarts.md gives the privacy argument."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accounting._shared import Mark, resumed_runs
from tta_jax._commands.predicting import Prediction
from tta_jax._core.adapter import AdapterState
from tta_jax._images.image_set import Record
from tta_jax._restarts import snapshots
from tta_jax._restarts.journal import Journal
from tta_jax._verdict.verdict import Verdict

NOT_COVERED = "the --work folder, and a run from a restored or copied one, unless a ledger refused that"
_MOST_CHECKPOINTS = 100  # each one rewrites the ledger's checksum, which takes seconds in a large ledger


def digest_of(records: Sequence[Record]) -> str:
    """Identifies the records, their files and those files' bytes."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps([record.id, [(file.name, file.digest()) for file in record.paths]]).encode())
    return digest.hexdigest()


class WorkFolder:
    """One run's journal. Every step is on disk, and known to the ledger, before anything is made of it."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], ledger: Path | None) -> None:
        self.journal, self.ledger = Journal(folder, settings), ledger

    def begin(self, records: Sequence[Record], stream: Sequence[Record], *, new_records: bool) -> Mark:
        """Pins the order, and who is admitted. Charge the ledger next, under the mark returned."""
        position = {record.paths[0]: index for index, record in enumerate(records)}
        mark, order = Mark.first(), [(position[record.paths[0]], record.admitted) for record in stream]
        progress = {"done": 0, "checkpoints": 0, "predictions": 0, "new_records": new_records}
        self.journal.commit(progress=progress, entries={f"order of {mark.run_id}": order}, mark=mark)
        return mark

    def stream(self, records: Sequence[Record]) -> list[Record]:
        order = self.journal.get(f"order of {self.journal.mark.run_id}")
        return [records[index]._replace(admitted=admitted) for index, admitted in order]

    def predictions(self) -> list[Prediction]:
        found = []
        for checkpoint in range(self.journal.progress["checkpoints"]):
            for *fields, scores in self.journal.get(f"predictions {checkpoint}"):
                found.append(Prediction(*fields))
                if scores is not None:
                    found[-1].scores = scores
        return found

    def checkpoint(
        self, state: AdapterState, predictions: Sequence[Prediction], done: int, total: int
    ) -> None:
        """Saves the run after `done` of `total` records, if that ends a window and is far enough on."""
        far_enough = (done - self.journal.progress["done"]) * _MOST_CHECKPOINTS >= total
        if done < total and far_enough and snapshots.between_windows(state):
            self.save(state, predictions, done)

    def save(self, state: AdapterState, predictions: Sequence[Prediction], done: int) -> None:
        before = self.journal.progress
        new = [(*row, row.scores) for row in predictions[before["predictions"] :]]
        progress = {"done": done, "checkpoints": before["checkpoints"] + 1, "predictions": len(predictions)}
        self._commit(
            progress, arrays=snapshots.of(state), entries={f"predictions {before['checkpoints']}": new}
        )

    def finish(self, verdict: Verdict | None, outputs: Sequence[str]) -> None:
        """After this, the run draws nothing more."""
        self._commit({"verdict": verdict and verdict.to_dict(), "outputs": outputs})

    def _commit(self, progress: Mapping[str, Any], **changes: Any) -> None:
        self.journal.commit(
            progress={**self.journal.progress, **progress}, mark=self.journal.mark.next(), **changes
        )
        if self.ledger is not None:
            resumed_runs.confirm(self.ledger, self.journal.mark)
