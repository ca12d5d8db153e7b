"""Choosing between randomised response and the cap, on held-out rows. Not private.

For one task, randomised response is the better unless some classes are best left out of its answers. So a cap
is trained only if that leaves it room to win, or if there are several tasks.
"""

import numpy as np

from nvdp_jax._estimators import response_decoding
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._privacy.spherical_cap import Cap
from nvdp_jax._tasks import Classes, each_column, spans
from nvdp_jax._training.certified_training import EncodedExamples, Trained

_DRAWS = 50
_ROOM = 0.01  # in accuracy
_STANDARD_ERRORS = (
    2  # by which a cap must win, so that chance seldom takes the user from the better mechanism
)


def best_for_classes(
    examples: EncodedExamples, epsilon: float, classes: tuple[int, ...]
) -> tuple[Trained, str]:
    """The better model, and the reason in words. Both have rows of one shape."""
    response = examples.train(Mechanism.response(epsilon, classes))
    if not len(examples.held_out):
        return response, "Chose randomised response: there are too few rows to compare it with the cap."
    by_response = _accuracies(examples, response)
    if isinstance(examples.task, Classes):
        logits = np.asarray(examples.posterior(response.sender, examples.held_out).mean)[:, 0, : classes[0]]
        true = examples.task.indices(examples.labels_of(examples.held_out))
        if response_decoding.accuracy_with_fewer_answers(logits, true, epsilon) < by_response.mean() + _ROOM:
            return response, (
                f"Chose randomised response, which scores {by_response.mean():.1%} on {len(true)} held-out "
                "rows. The cap has no room to beat it on this task; for other uses, give --mechanism cap."
            )
    _, dim = response.sender.row_shape
    cap = examples.train(Mechanism(slots=1, dim=dim, limits=Cap(slots=1, dim=dim, epsilon=epsilon)))
    by_cap = _accuracies(examples, cap)
    lead = by_cap - by_response
    cap_wins = lead.mean() > _STANDARD_ERRORS * lead.std() / np.sqrt(len(lead))
    return cap if cap_wins else response, (
        f"Chose {'the cap' if cap_wins else 'randomised response'}: on {len(lead)} held-out rows, response "
        f"scores {by_response.mean():.1%} and the cap {by_cap.mean():.1%}."
    )


def _accuracies(examples: EncodedExamples, trained: Trained) -> np.ndarray:
    """For each held-out row, how often the receiver is right, over its labels and over draws of the noise."""
    posterior, seed = examples.posterior(trained.sender, examples.held_out), examples.insecure_seed
    columns = each_column(examples.task, examples.labels_of(examples.held_out))
    true = np.stack([task.indices(labels) for task, labels in columns if isinstance(task, Classes)], axis=1)
    right = np.zeros(len(true))
    for draw in range(_DRAWS):
        outputs, _ = trained.sender.outputs(
            posterior, trained.receiver, no_privacy=False, insecure_seed=None if seed is None else seed + draw
        )
        for place, span in enumerate(spans([task.outputs for task, _ in columns])):
            right += outputs[:, span].argmax(axis=1) == true[:, place]
    accuracies: np.ndarray = right / (_DRAWS * np.sum(true >= 0, axis=1))
    return accuracies
