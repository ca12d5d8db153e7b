"""A plot of what the model predicted along the stream, for the operator alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from _dp_io import figures
from tta_jax._commands.predicting import Prediction


def write(path: Path, stream: Sequence[Prediction]) -> None:
    rows = [(i, p.class_index, p.confidence) for i, p in enumerate(stream) if p.class_index is not None]
    position, predicted, confidence = np.array(rows).reshape(-1, 3).T
    span = max(1, min(64, len(rows) // 4))
    with figures.drawn(path, size=(9, 6)) as figure:
        figure.suptitle(
            "NOT PRIVATE: drawn from raw predictions. Do not share it with the model.", color="firebrick"
        )
        top, bottom = figure.subplots(2, sharex=True)
        top.plot(position, confidence, ".", markersize=2, alpha=0.4, label="each image")
        top.plot(
            position[span - 1 :], np.convolve(confidence, np.ones(span) / span, "valid"), label=f"last {span}"
        )
        top.set(ylabel="confidence", ylim=(0, 1.02))
        top.legend(loc="lower right")
        bottom.plot(position, predicted, ".", markersize=3, alpha=0.5)
        bottom.set(
            xlabel="position in the stream", ylabel="predicted class", title="A collapse shows as one line"
        )
        bottom.locator_params(axis="y", integer=True)
