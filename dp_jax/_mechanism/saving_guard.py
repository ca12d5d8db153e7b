"""Noticing that a state is being saved with its secrets, without changing how it is laid out."""

import warnings

from dp_jax._mechanism import call_stack

_ADVICE = (
    "Whoever reads them can undo the noise, and a restored copy draws the same noise again. Save "
    "dp_jax.without_secrets(state); after restoring, call dp_jax.reseed, or plan.resume if it is a Plan's"
)


def warn(route: str) -> None:
    """For the routes that also carry a state within a program, and so cannot be refused."""
    warnings.warn(f"{route} was given a state that holds secrets. {_ADVICE}", stacklevel=3)


def check_listing(*, has_key: bool) -> None:
    """Called when the leaves of a state with secrets are listed by name, as Orbax and `nnx.state` do.

    Orbax has no hook for a node of a tree. A leaf that it cannot save would also stop it from restoring a
    checkpoint into the result of `init`, so the stack has to tell saving from restoring.
    """
    if any(name.endswith((".save", ".async_save")) for name in call_stack.within("orbax")):
        if has_key:
            raise ValueError(f"Orbax was given a state that holds secrets. {_ADVICE}")
        warn("Orbax")  # a window alone may belong to an adapter without privacy
    elif call_stack.within("flax.nnx")[-1:] == ["state"]:  # and not as a part of `Optimizer.update`
        warn("nnx.state")
