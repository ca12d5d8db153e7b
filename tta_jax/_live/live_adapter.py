"""A classifier for a service, which adapts to the images that it is asked about."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from PIL import Image

from _dp_io import checks, messages, record_ids
from accounting._shared import LedgerOptions, Mark, chains, charged
from tta_jax._commands import earlier_runs, outputs, predicting
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax._commands.predicting import Prediction
from tta_jax._images import batching
from tta_jax._live import decoding
from tta_jax._live.learner import Learner, Slot
from tta_jax._restarts.journal import Journal
from tta_jax.models._classifier import Classifier
from tta_jax.models._loading import load_classifier

_NOT_COVERED = (
    "an image that is submitted without an id, or under a second one: each time, it is a separate record",
    "the ids, the order and times at which images arrive, and when the service restarts",
    "the state folder, and a run from a restored or copied one, unless a ledger refused that",
)


class LiveAdapter:
    """Predicts at once, and learns from the same images in the background, with the default method.

    Use it as a context manager, or call `close`. Opening an existing `state_dir` with the same settings
    carries on. It is safe under threads; a second `LiveAdapter` on the same folder is refused.

    The guarantee covers every model that it ever serves or exports, for one image, however long it runs and
    however often it restarts. A prediction reveals its own image, and no other beyond that guarantee.

    Args:
        state_dir: A folder of its own. It holds the ids, so keep it as you keep the images.
        model: As in `load_classifier`, or a `Classifier`.
        epsilon: What the whole stream costs each image.
        delta: The probability allowed beyond that bound.
        records: About how many recent images the model should reflect. It sets the step size.
        balanced: Declares that the classes are about equally common.
        class_shares: Declares how common each class is, by label or in a table.
        reference_images: As in `dp-tta adapt --reference-images`. Submitting one causes a warning.
        trainable: Patterns for the parameters to adapt, as in `dp-tta adapt --trainable`.
        precision: As in `dp-tta adapt --precision`.
        approximate_gradients: As in `default_adapter`.
        ledger: A ledger's file. Each id is charged before it is learned from, and one that cannot afford that
            is only predicted.
        budget: The most epsilon that the ledger lets one image spend.
        budget_delta: The delta at which the budget holds.
        insecure_seed: Makes the noise repeatable, for tests. It voids the guarantee.
        model_options: Those of `load_classifier`.
    """

    def __init__(
        self,
        state_dir: str | Path,
        *,
        model: str | Path | Classifier,
        epsilon: float,
        delta: float = 1e-6,
        records: int = 3000,
        balanced: bool = False,
        class_shares: str | Path | Mapping[str, float] | None = None,
        reference_images: str | Path | None = None,
        trainable: Sequence[str] | None = None,
        precision: str = "auto",
        approximate_gradients: bool = False,
        ledger: str | Path | None = None,
        budget: float | None = None,
        budget_delta: float | None = None,
        insecure_seed: int | None = None,
        **model_options: Any,
    ) -> None:
        options = AdaptOptions(
            epsilon=checks.positive("epsilon", epsilon),
            delta=delta,
            balanced=balanced,
            class_shares=class_shares,
            reference_images=reference_images,
            trainable=trainable,
            precision=precision,
            approximate_gradients=approximate_gradients,
            insecure_seed=insecure_seed,
            no_verdict=True,
        )
        records = checks.integer("records", records)
        ledger_options = LedgerOptions(ledger=ledger, budget=budget, budget_delta=budget_delta)
        if isinstance(model, Classifier) and model_options:
            raise ValueError(f"{', '.join(model_options)} cannot be given for a model that is already loaded")
        self._classifier = classifier = (
            model if isinstance(model, Classifier) else load_classifier(model, **model_options)
        )
        classifier._require_preprocessing()
        # Absolute, since a service may change its working folder.
        self._folder, self._ledger = (
            Path(state_dir).absolute(),
            None if ledger is None else Path(ledger).absolute(),
        )
        outputs.require_apart(None, classifier._source, self._folder, self._ledger)
        options = options.fitted_to(classifier)
        parent = earlier_runs.read(classifier, options.unit) if options.price else None
        ledger_options.require_guarantee(options.price is not None and (parent is None or parent.private))
        options.warn_of_little_use(classifier, records)
        self._adapter = options.adapter_for(classifier, records, live=True)
        self._public_digests = {_digest(image) for batch in self._adapter._reference for image in batch}
        privacy = options.record(self._adapter, also_not_covered=_NOT_COVERED)

        pinned = {"command": "live", **options.pinned(classifier, parent), "records": records}
        journal = Journal(self._folder, pinned | {"ledger": ledger is not None})
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(journal.close)
            has_begun = journal.resume(self._ledger)
            admission = ledger_options.admit(
                [], command=earlier_runs.LIVE, unit=options.unit, price=options.price, delta=delta
            )
            if not has_begun:
                journal.commit(progress={"begun": True}, mark=Mark.first())
                admission.charge(privacy, journal.mark)
            self._learner = Learner(
                self._adapter, classifier, options.params_for(classifier), journal, self._ledger
            )
            self._journal = journal
            on_failure.pop_all()
        if self._ledger:
            privacy = charged(privacy, journal.mark.run_id)
        self._privacy = chains.composed(parent, privacy, new_records=False) if parent else privacy

        self._apply, self._most_at_once = jax.jit(classifier.apply), batching.microbatch_size(classifier)
        self._thread, self._process = ThreadPoolExecutor(1, "dp-jax learner"), os.getpid()
        self._room = threading.Semaphore(self._adapter._window)  # bounds the images that wait for the learner
        self._lock, self._closed = threading.Lock(), False

    @property
    def privacy(self) -> dict[str, Any]:
        """The guarantee, as `export` writes it in `privacy.json`."""
        return self._privacy.to_dict()

    def predict(
        self, images: Sequence[Image.Image | bytes | None], ids: Sequence[str | int] | None = None
    ) -> list[Prediction]:
        """The current model's prediction for each image, whose `path` is its id or its position in the call.

        An image that cannot be read gets an empty prediction, and never fails the others. If images come
        faster than they can be learned from, the call waits.

        Args:
            images: PIL images, or the bytes of image files. Pass None for one that you could not get.
            ids: A public name for each image, never made from its content. An id is learned from once, ever.
                Without ids each submission is a new record, which a ledger does not allow.
        """
        names = self._names(images, ids)
        pixels = [
            self._submit(image, name, has_id=ids is not None)
            for image, name in zip(images, names, strict=True)
        ]
        params = self._learner.served
        predictions: list[Prediction] = []
        for part in _in_powers_of_two(len(images), self._most_at_once):
            readable = np.array([values is not None for values in pixels[part]])
            blank = np.zeros(self._classifier.input_shape, np.float32)
            batch = np.stack([blank if values is None else values for values in pixels[part]])
            predictions += predicting.from_logits(
                names[part], readable, self._apply(params, batch), self._classifier
            )
        return predictions

    def export(self, out: str | Path) -> None:
        """Writes the current model and its `privacy.json` into a new folder, as `dp-tta adapt` does.

        It waits for the windows that are already full. It draws no noise, and so costs nothing more.
        """
        outputs.require_apart(Path(out), None, self._folder, self._ledger)
        with self._lock:
            caught_up = None if self._closed else self._in_turn(lambda: None)
        if caught_up:
            caught_up.result()
        params = self._adapter.merge(self._classifier.params, self._learner.state)
        outputs.write_model(Path(out), self._classifier, params, self._privacy)

    def close(self) -> None:
        """Learns from the unfinished window, with full noise, and frees the folder. `export` still works."""
        with self._lock:
            if self._closed:
                return
            self._require_open()
            self._closed = True
        self._thread.shutdown()
        with contextlib.closing(self._journal):  # in this thread, since under `atexit` no other takes work
            self._learner.finish_window()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _names(self, images: Sequence[Any], ids: Sequence[str | int] | None) -> list[str]:
        if isinstance(images, Image.Image | bytes | str) or isinstance(ids, str | bytes):
            raise ValueError("predict takes a list of images and a list of ids, even for one image")
        if ids is None and self._ledger:
            raise ValueError("a ledger charges each image by its id, so predict needs ids")
        if ids is not None and len(ids) != len(images):
            raise ValueError(f"there are {len(images)} images but {len(ids)} ids")
        return ["" if name is None else str(name) for name in (range(len(images)) if ids is None else ids)]

    def _submit(self, image: Image.Image | bytes | None, name: str, *, has_id: bool) -> np.ndarray | None:
        """The image's pixels. It takes its place in the stream before it is decoded."""
        id_, decoded = record_ids.canonical(name) if has_id else None, Future[np.ndarray | None]()
        pixels = None
        try:
            if id_ == "":
                messages.warn("an image has an empty id, so nothing is learned from it")
            else:
                self._reserve(id_, decoded)
            result = decoding.pixels(image, self._classifier)
            if isinstance(result, Exception):
                messages.warn(f"cannot read the image {name!r}: {result}")
            else:
                pixels = result
                if self._public_digests and _digest(pixels) in self._public_digests:
                    messages.warn(f"the image {name!r} is also a reference image, so it has no protection")
        finally:
            decoded.set_result(pixels)
        return pixels

    def _reserve(self, id_: str | None, decoded: "Future[np.ndarray | None]") -> None:
        def learn() -> None:
            try:
                self._learner.take(Slot(id_, decoded.result()))
            except Exception as error:  # the service goes on predicting, and the next window tries again
                messages.warn(f"nothing was learned from the last window of images: {error}")
            finally:
                self._room.release()

        self._require_open()
        self._room.acquire()
        try:
            with self._lock:
                self._in_turn(learn)
        except ValueError:
            self._room.release()
            raise

    def _in_turn(self, task: Any) -> "Future[None]":
        """Queues a task for the learner's thread. Hold the lock."""
        self._require_open()
        return self._thread.submit(task)

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("this LiveAdapter is closed")
        if os.getpid() != self._process:  # both processes would hold one key, and add the same noise
            raise ValueError("this LiveAdapter was opened before a fork; open it in the process that serves")


def _digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.astype(np.float32).tobytes()).digest()


def _in_powers_of_two(count: int, most: int) -> Iterator[slice]:
    """Cuts `count` items so that a few compiled sizes serve every call, with no padding."""
    start = 0
    while start < count:
        size = 2 ** (min(count - start, most).bit_length() - 1)
        yield slice(start, start + size)
        start += size
