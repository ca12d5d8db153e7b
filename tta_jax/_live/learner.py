"""Turning submitted images into committed updates. docs/methods/restarts.md gives the privacy argument."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from _dp_io import messages
from accounting._shared import resumed_runs
from tta_jax._core.adapter import Adapter, AdapterState
from tta_jax._core.parameters import PyTree
from tta_jax._restarts import snapshots
from tta_jax._restarts.journal import Journal
from tta_jax.models._classifier import Classifier

BATCH = 16  # every window of the default is a multiple of it, and a short last one gets little padding


class Slot(NamedTuple):
    id: str | None  # canonical
    pixels: np.ndarray | None  # None for an unreadable image, which keeps its slot


class Learner:
    """One thread at a time may call it. Any may read `state` and `served`, which are always on disk too.

    Attributes:
        state: After the last committed update.
        served: The parameters to predict with.
    """

    def __init__(
        self, adapter: Adapter, classifier: Classifier, params: PyTree, journal: Journal, ledger: Path | None
    ) -> None:
        """`params` are the classifier's, in the precision to compute with."""
        self._adapter, self._classifier, self._params = adapter, classifier, params
        self._journal, self._ledger = journal, ledger
        self._step, self._finish = jax.jit(adapter.step), jax.jit(adapter._finish)
        self._window: list[Slot] = []
        self._ids_in_window: set[str] = set()
        self._ledger_has_mark = True
        self._restart()

    def take(self, slot: Slot) -> None:
        """Gives the image the next slot, unless its id has ever had one."""
        if slot.id is not None:
            if slot.id in self._ids_in_window or slot.id in self._journal:
                return
            self._ids_in_window.add(slot.id)
        self._window.append(slot)
        if len(self._window) == self._adapter._window:
            self.finish_window()

    def finish_window(self) -> None:
        """Spends the window's ids, charges them, learns, and commits the model. Only then is it served."""
        window, self._window, self._ids_in_window = self._window, [], set()
        if not window:
            return
        try:
            admitted = self._spend([slot.id for slot in window if slot.id is not None]) or [True] * len(
                window
            )
            state = self._learn(window, admitted)
            self._journal.commit(arrays=snapshots.of(state))
        except BaseException:
            # Noise may have been drawn for a sum that is now lost. The next sum must not get the same.
            self._restart()
            raise
        self._serve(state)

    def _spend(self, ids: list[str]) -> list[bool] | None:
        """With a ledger, returns which of the ids could afford the charge."""
        journal, entries = self._journal, dict.fromkeys(ids, True)
        if self._ledger is None:
            journal.commit(entries=entries)
            return None
        if not self._ledger_has_mark:
            resumed_runs.confirm(self._ledger, journal.mark)
        self._ledger_has_mark = False
        journal.commit(entries=entries, mark=journal.mark.next())
        admitted = resumed_runs.charge_more(self._ledger, journal.mark, ids)
        self._ledger_has_mark = True
        if refused := admitted.count(False):
            messages.warn(
                f"{refused} of the last {len(ids)} images cannot afford the charge, and add nothing"
            )
        return admitted

    def _learn(self, window: list[Slot], admitted: list[bool]) -> AdapterState:
        state = self.state
        for start in range(0, len(window), BATCH):
            pixels, mask = np.zeros((BATCH, *self._classifier.input_shape), np.float32), np.zeros(BATCH, bool)
            for lane, slot in enumerate(window[start : start + BATCH]):
                if slot.pixels is not None and admitted[start + lane]:
                    pixels[lane], mask[lane] = slot.pixels, True
            state, _ = self._step(self._params, state, pixels, mask)
        return state if snapshots.between_windows(state) else self._finish(self._params, state)

    def _restart(self) -> None:
        """Goes back to what is on disk, with a new key."""
        self._serve(snapshots.restored(self._adapter.init(self._classifier.params), self._journal.arrays))

    def _serve(self, state: AdapterState) -> None:
        self.state, self.served = state, self._adapter.merge(self._params, state)
