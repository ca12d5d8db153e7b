"""Keeping compiled programs from one run of a command to the next."""

import jax
import platformdirs

_MAX_BYTES = 2**30


def remember() -> None:
    """Turns on JAX's compilation cache in the user's cache folder, unless the user has set one.

    A program holds whatever it closes over, so data and keys must always be its arguments.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = platformdirs.user_cache_dir("dp-jax", ensure_exists=True)
    except OSError:  # a service account may have no home, and a run needs no cache
        return
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
