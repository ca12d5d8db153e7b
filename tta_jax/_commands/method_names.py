"""The published methods by their names in `--method`. To offer another, add it to `METHODS`."""

from collections.abc import Callable

import tta_jax

# Each is a lambda because `tta_jax.tent` imports JAX on first use, and `--help` needs only the names.
METHODS: dict[str, Callable[..., "tta_jax.Method"]] = {
    "tent": lambda **options: tta_jax.tent(**options),
    "eata": lambda **options: tta_jax.eata(**options),
    "sar": lambda: tta_jax.sar(),
    "deyo": lambda: tta_jax.deyo(),
    "come": lambda: tta_jax.come(),
    "deyo-come": lambda: tta_jax.deyo(come=True),
}
# As in their papers, these leave the normalisation layers of the last blocks frozen.
EARLY_LAYERS_ONLY = ("sar", "deyo", "deyo-come")
