"""Refusing the optax wrappers that would act on gradients before they have noise."""

from dp_jax._mechanism import call_stack

_FAULTS = {
    "MultiSteps": "would average different examples' gradients before they are clipped",
    "apply_if_finite": "would let one example decide whether a step is taken",
    "conditionally_mask": "would skip steps with the raw gradients in hand",
    "conditionally_transform": "would let raw gradients through",
    "flatten": "would merge the batch axis with the others",
    "contrib.mechanize": "would take its step size from raw gradients",
    "contrib.sam": "would take its ascent steps on raw gradients",
    "contrib.scale_by_galore": "would take its projection from raw gradients",
}


def require_none() -> None:
    """Raises if one of them called this `init`.

    They pass `init` the plain parameters, and most fail in their own `update` before they reach ours. So only
    the stack shows them.
    """
    running = {name.partition(".")[0] for name in call_stack.within("optax")}
    for wrapper, fault in _FAULTS.items():
        if wrapper.removeprefix("contrib.") in running:
            raise ValueError(
                f"private_mean and clipped_mean must not be wrapped in optax.{wrapper}, which {fault}. Wrap "
                f"only what follows them, as in optax.chain(private_mean(...), optax.{wrapper}(...)). For a "
                "large batch, give clipped_grad a microbatch_size, or add the ClippedSums of its parts with "
                "jax.tree.map(jnp.add, a, b). A gradient that is not finite already counts as zero"
            )
