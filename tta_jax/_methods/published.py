"""The published adaptation methods.

To add one, write its loss in `losses.py` and a function here. For `dp-tta adapt --method`, also list its name
in `_commands/method_names.py`.
"""

from _dp_io import checks
from tta_jax._core import parameters
from tta_jax._core.parameters import PyTree
from tta_jax._methods import losses
from tta_jax._methods.method import RELIABLE_ENTROPY, FullMethod, Method


def tent(*, multi_label: bool = False) -> Method:
    """Tent (arXiv 2006.10726): minimise the entropy of every prediction.

    With `multi_label`, each logit is a yes or no of its own, and their entropies add.
    """
    return FullMethod(loss=losses.label_entropies if multi_label else losses.entropy)


def come() -> Method:
    """COME (arXiv 2410.10894): Tent with an entropy that does not reward ever larger logits."""
    return FullMethod(loss=losses.opinion_entropy)


def sar(*, rho: float = 0.05) -> Method:
    """SAR (arXiv 2302.12400): take the entropy's gradient a distance `rho` uphill.

    The private form finds uphill from the previous noisy gradient, and has no filter and no recovery.
    """
    return FullMethod(loss=losses.entropy, margin=RELIABLE_ENTROPY, rho=checks.non_negative("rho", rho))


def eata(*, fisher: PyTree = None, beta: float = 2000.0) -> Method:
    """EATA (arXiv 2204.02610): weigh confident examples more, and hold important parameters in place.

    Args:
        fisher: Each parameter's importance, shaped like the parameters (frozen ones may be left out), from
            `fisher_information`. It must come from public data. Without it there is no penalty.
        beta: The penalty is beta * sum(fisher * (adapted - source)^2).
    """
    beta = checks.non_negative("beta", beta)
    penalty = None if fisher is None else {n: 2 * beta * f for n, f in parameters.by_name(fisher).items()}
    return FullMethod(
        loss=losses.entropy, margin=RELIABLE_ENTROPY, weighted=True, diverse=True, penalty=penalty
    )


def deyo(*, come: bool = False, grid: int = 4) -> Method:
    """DeYO (arXiv 2403.07366): favour predictions that shuffling `grid` x `grid` tiles would destroy.

    With `come`, COME's entropy replaces the ordinary one. Inputs must be images [B, H, W, C].
    """
    loss = losses.opinion_entropy if come else losses.entropy
    return FullMethod(loss=loss, margin=0.5, weighted=True, grid=checks.integer("grid", grid, least=2))
