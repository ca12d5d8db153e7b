"""Adapting a checkpoint to a folder of images, and saving it with its privacy record."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from _dp_io import drafts, files
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import Admission, LedgerOptions, chains, charged, paid_for
from tta_jax._commands import admitting, earlier_runs, judging, outputs, public_images, work_folder
from tta_jax._commands.adapt_loop import AdaptLoop
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax._commands.predicting import Prediction
from tta_jax._commands.work_folder import WorkFolder
from tta_jax._core.adapter import Adapter, AdapterState
from tta_jax._core.parameters import PyTree
from tta_jax._images import batching
from tta_jax._images.image_set import ImageSet, Record, open_images
from tta_jax._restarts import journal, snapshots
from tta_jax._verdict import budget as verdict_budget
from tta_jax._verdict.verdict import Verdict
from tta_jax.models._classifier import Classifier
from tta_jax.models._loading import load_classifier, split_options


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What `adapt_folder` did.

    Attributes:
        privacy: The adapted model's guarantee, as saved in `privacy.json`: its `epsilon`, `delta`, `unit`,
            `mechanism` and what is `not_covered`. Without a guarantee, `private` is False.
        predictions: What the model predicted for each image as it adapted, in the order of the stream.
            They are not private.
        records: The number of images, or with `group_by` of people.
        verdict: Whether the adapted model looks better than its source. The guarantee covers it. It is None
            with `no_verdict`.
    """

    privacy: dict[str, Any]
    predictions: list[Prediction]
    records: int
    verdict: Verdict | None = None


def adapt_folder(
    images: str | Path,
    *,
    model: str | Path,
    out: str | Path,
    path_column: str | None = None,
    quoting: str | None = None,
    predictions: str | Path | None = None,
    report: str | Path | None = None,
    work: str | Path | None = None,
    new_records: bool = False,
    ledger: str | Path | None = None,
    budget: float | None = None,
    budget_delta: float | None = None,
    skip_spent: bool = False,
    copies: str | None = None,
    **settings: Any,
) -> Adaptation:
    """Does what `dp-tta adapt` does; `settings` are its other options, such as `epsilon=10`.

    Each image is learned from once, in a secret random order. The new folder `out` receives the adapted model
    and `privacy.json`, and nothing else. Mistakes raise ValueError or OSError before the slow work starts,
    and so does a run that would overspend. A `ledger` is charged after that work, before anything is written;
    with `work`, it is charged once, at the start.
    """
    model_options, settings = split_options(settings)
    options = AdaptOptions(**settings)
    ledger_options = LedgerOptions(
        ledger=ledger, budget=budget, budget_delta=budget_delta, skip_spent=skip_spent, copies=copies
    )
    ledger_options.require_guarantee(options.price is not None)
    targets = outputs.Outputs(
        Path(out), *(None if path is None else Path(path) for path in (predictions, report))
    )
    if work is None or not Path(work, journal.FILE_NAME).exists():  # or the run may have written some already
        targets.require_new()
    outputs.require_apart(targets.out, model, predictions, report, ledger, work)

    image_set = open_images(images, path_column=path_column, group_by=options.group_by, quoting=quoting)
    for flag, public in options.public_folders.items():
        public_images.require_disjoint(image_set, public, flag)
    classifier = load_classifier(model, **model_options)
    options = options.fitted_to(classifier)
    params = options.params_for(classifier)
    batching.require_readable(image_set, classifier)
    parent = earlier_runs.read(classifier, options.unit) if options.price else None
    ledger_options.require_guarantee(parent is None or parent.private)
    run = _Run(options, ledger_options, image_set, classifier, params, parent, new_records, targets)
    if work is None:
        return run.at_once()

    for path in filter(None, (ledger, report)):
        if drafts.is_within(Path(path), Path(images)):  # on resuming, it could count as one more image
            raise ValueError(f"with --work, {path} must lie outside {images}")
    pinned = {
        "command": "adapt",
        **options.pinned(classifier, parent),
        "ledger": ledger is not None,
        "images_digest": work_folder.digest_of(image_set.records),
    }
    folder = WorkFolder(Path(work), pinned, None if ledger is None else Path(ledger))
    with contextlib.closing(folder.journal):
        return run.resumably(folder)


@dataclasses.dataclass(frozen=True)
class _Run:
    """An adaptation whose options, images and model have been checked."""

    options: AdaptOptions
    ledger_options: LedgerOptions
    images: ImageSet
    classifier: Classifier
    params: PyTree  # the classifier's, in the precision to compute with
    parent: PrivacyRecord | None
    declared_new: bool
    targets: outputs.Outputs

    def at_once(self) -> Adaptation:
        admission, stream, new_records = self._admit()
        adapter = self.options.adapter_for(self.classifier, len(stream))
        privacy, loop = self.options.record(adapter), self._loop(adapter)
        state = loop.over_people(stream) if self.options.group_by else loop.over_images(stream)
        verdict = self._judge(adapter, state, stream)

        files.require_new(self.targets.out)  # again, so that a name taken or a disk filled costs no budget
        privacy = self._with_parent(admission.charge(privacy), new_records)
        with paid_for(privacy):
            adapted = adapter.merge(self.classifier.params, state)
            self.targets.write(self.classifier, adapted, privacy, loop.predictions)
        return Adaptation(privacy.to_dict(), loop.predictions, len(stream), verdict)

    def resumably(self, work: WorkFolder) -> Adaptation:
        records, has_begun = self.images.records, work.journal.resume(work.ledger)
        if "verdict" not in work.journal.progress:
            self.targets.require_new()
        adapter = self.options.adapter_for(self.classifier, len(records))
        privacy = self.options.record(adapter, also_not_covered=(work_folder.NOT_COVERED,))
        if not has_begun:
            admission, stream, new_records = self._admit()
            admission.charge(privacy, work.begin(records, stream, new_records=new_records))
        if work.ledger is not None:
            privacy = charged(privacy, work.journal.mark.run_id)
        privacy = self._with_parent(privacy, work.journal.progress["new_records"])

        stream, predictions, done = work.stream(records), work.predictions(), work.journal.progress["done"]
        if done < len(stream):
            loop = dataclasses.replace(
                self._loop(adapter),
                saved=work.journal.arrays,
                predictions=predictions,
                after_batch=lambda state, more: work.checkpoint(state, predictions, done + more, len(stream)),
            )
            over = loop.over_people if self.options.group_by else loop.over_images
            work.save(over(stream[done:]), predictions, len(stream))
        state = snapshots.restored(adapter.init(self.classifier.params), work.journal.arrays)
        begun = work.journal.progress.get("outputs", ())
        if "verdict" not in work.journal.progress:
            work.finish(self._judge(adapter, state, stream), self.targets.names)

        adapted, verdict = adapter.merge(self.classifier.params, state), work.journal.progress["verdict"]
        self.targets.write(self.classifier, adapted, privacy, predictions, begun=begun)
        return Adaptation(privacy.to_dict(), predictions, len(stream), verdict and Verdict.from_dict(verdict))

    def _admit(self) -> tuple[Admission, list[Record], bool]:
        """The admission, the records in a secret order, and whether the parent model used none of them."""
        options = self.options
        admission, records = admitting.admit(
            self.images,
            self.ledger_options,
            command="adapt",
            unit=options.unit,
            price=options.price,
            delta=options.delta,
        )
        options.warn_of_little_use(self.classifier, len(records))
        new_records = self.parent is not None and earlier_runs.records_are_new(
            self.parent, admission, declared=self.declared_new, model=self.classifier._source
        )
        return admission, batching.shuffled(records, self.options.insecure_seed), new_records

    def _loop(self, adapter: Adapter) -> AdaptLoop:
        batch_size, window = self.options.read_size_and_window(self.classifier, adapter.privacy)
        return AdaptLoop(adapter, self.classifier, self.params, batch_size, window)

    def _judge(self, adapter: Adapter, state: AdapterState, stream: list[Record]) -> Verdict | None:
        if (noise := self.options.verdict_noise) is None:
            return None
        return judging.verdict_for(
            stream,
            (self.classifier, adapter.merge(self.params, state)),
            (self.classifier, self.params),
            noise_multiplier=noise,
            class_shares=self.options.declared_shares(self.classifier),
            insecure_seed=self.options.insecure_seed,
            most_records=verdict_budget.records_needed(noise),
        )

    def _with_parent(self, privacy: PrivacyRecord, new_records: bool) -> PrivacyRecord:
        return chains.composed(self.parent, privacy, new_records=new_records) if self.parent else privacy
