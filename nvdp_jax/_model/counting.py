"""`count`: how common each class is in a release."""

from typing import Any

from nvdp_jax._estimators import class_shares
from nvdp_jax._estimators.class_shares import Share
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._tasks import Classes, Several, Task, each_task


def count(release: Release, receiver: Receiver | None = None) -> dict[str, Any]:
    """Each class's share of the rows, corrected for the noise, with a 95% interval. It costs no privacy.

    It counts the release's randomised labels, if it has any. Otherwise it needs the model's own `receiver`,
    and corrects for the model's mistakes too. That assumes that each class's rows are like those of that
    class in training, however common the classes have become.

    Returns:
        A `Share` for each label. With several tasks, one such mapping for each classification, by its name.
    """
    if not isinstance(release, Release) or not isinstance(receiver, Receiver | None):
        raise ValueError(
            "count takes a Release, as from Release.load, and a Receiver, such as model.receiver"
        )
    if receiver is not None:
        receiver._checked(release)
    if release.labels is not None and (noise := release._label_noise) and _has_classes(noise.task):
        found = {
            place: class_shares.shares(column.unbiased(answers))
            for place, (column, answers) in enumerate(noise.by_column(release.labels))
            if isinstance(column.task, Classes)
        }
        return _by_label(noise.task, found)
    if receiver is None:
        raise ValueError(
            "there are no classes to count: the release has none among its labels, so give as --model "
            "one that was trained for them, or ask for a release made with --label-epsilon"
        )
    if not _has_classes(receiver._task):
        raise ValueError("this model predicts scores, so there are no classes to count")
    tasks, counters = each_task(receiver._task), receiver._counters
    if any(isinstance(task, Classes) and place not in counters for place, task in enumerate(tasks)):
        raise ValueError(
            "this receiver has no measure of how its vectors tell the classes apart. Ask for a release made "
            "with --label-epsilon, or from a model trained with --mechanism response, and give that model"
        )
    vectors = release._mechanism.unbiased(release.sample.z)
    found = {
        place: class_shares.shares(counter.one_hot_estimates(vectors), counter.variances)
        for place, counter in counters.items()
    }
    return _by_label(receiver._task, found)


def _has_classes(task: Task) -> bool:
    return any(isinstance(each, Classes) for each in each_task(task))


def _by_label(task: Task, found: dict[int, list[Share]]) -> dict[str, Any]:
    """`found` has the shares of each classification, by its place among the tasks."""
    tables = {
        place: dict(zip(each.labels, found[place], strict=True))
        for place, each in enumerate(each_task(task))
        if isinstance(each, Classes)
    }
    if isinstance(task, Several):
        return {task.names[place]: table for place, table in tables.items()}
    return tables[0]
