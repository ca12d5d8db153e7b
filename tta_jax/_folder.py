"""Adapting a checkpoint to a folder of images, and saving it with its privacy record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from _dp_io import figures, files, privacy, terminal
from dp_jax._local_devices import LocalDevices
from tta_jax import _images, _predictions, _report
from tta_jax._predictions import Prediction
from tta_jax._settings import Settings
from tta_jax.models._classifier import load_classifier


class Adaptation(NamedTuple):
    """What `adapt_folder` did. `predictions` are in stream order, and are not private."""

    privacy: dict[str, Any]
    predictions: list[Prediction]


def adapt_folder(
    images: str | Path,
    *,
    model: str | Path,
    out: str | Path,
    predictions: str | Path | None = None,
    report: str | Path | None = None,
    **settings: Any,
) -> Adaptation:
    """Does what `dp-tta adapt` does; `settings` are its other options, such as `epsilon=10`.

    Each image is used once, in a secret random order. The new folder `out` receives the adapted model and
    `privacy.json`, and nothing else. Mistakes raise ValueError or OSError before the slow work starts.
    """
    folder, out, chosen = Path(images), Path(out), Settings(**settings)
    _check_outputs(out, [Path(path) for path in (predictions, report) if path is not None])
    if report is not None:
        figures.require_possible(Path(report))
    paths = _images.find(folder)
    if chosen.fisher_images is not None:
        _check_disjoint(paths, _images.find(Path(chosen.fisher_images)))
    classifier = load_classifier(model)
    _images.require_readable(paths, classifier, folder)
    _warn_of_further_uses(paths, Path(model))

    adapter = chosen.adapter_for(classifier, len(paths))
    online: list[Prediction] = []
    stream = _images.shuffled(paths, chosen.insecure_seed)
    size = chosen.batch_size
    if chosen.method == "default" and adapter.privacy:  # its steps are set for windows of this size
        size = min(size, adapter.privacy.batch_size)
    devices, step = LocalDevices(size), jax.jit(adapter.step)
    params, state = devices.copy((classifier.params_in(chosen.precision), adapter.init(classifier.params)))
    for batch in _images.batches(stream, classifier, size, "Adapting", chosen.batches_per_update):
        state, logits = step(params, state, *devices.split((batch.pixels, batch.readable)))
        online += _predictions.from_logits(batch, logits, classifier.labels, folder)

    record = chosen.record(adapter)
    with files.staged(out) as draft:
        classifier.save(adapter.merge(classifier.params, state), draft)
        record.write(draft)
    if predictions is not None:
        _predictions.write(Path(predictions), online)
    if report is not None:
        _report.write(Path(report), online)
    return Adaptation(record.to_dict(), online)


def _check_outputs(out: Path, for_operator: Sequence[Path]) -> None:
    for path in (out, *for_operator):
        files.require_new(path)
    for path in for_operator:
        if path.resolve().is_relative_to(out.resolve()) or out.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"{path} is not private, so it must stay apart from the output folder {out}")
    if len({path.resolve() for path in for_operator}) < len(for_operator):
        raise ValueError("the predictions and the report need different names")


def _check_disjoint(protected: Sequence[Path], public: Sequence[Path]) -> None:
    in_protected, in_public = set(protected), set(public)
    for group in _images.copies([*protected, *public]):
        if in_protected.intersection(group) and in_public.intersection(group):
            raise ValueError(f"{group[0]} is also among the --fisher-images, which are used without noise")


def _warn_of_further_uses(paths: Sequence[Path], model: Path) -> None:
    """Tells the operator, and only the operator: the reported epsilon never depends on content."""
    for group in _images.copies(paths):
        terminal.warn(
            f"{len(group)} copies of one image count as separate records: {', '.join(map(str, group[:5]))}"
        )
    if (model / privacy.FILE_NAME).exists():
        terminal.warn(f"{model} was itself adapted; the epsilon reported here covers this run alone")
