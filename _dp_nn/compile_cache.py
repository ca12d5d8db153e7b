"""Keeping compiled programs from one run of a command to the next."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import platformdirs

_MAX_BYTES = 2**30
# JAX's warning when its cache fails, after which it compiles as usual. The group is the program's name.
_FAILURE = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '([\w.-]*)")


def enable() -> None:
    """Turns on JAX's compilation cache in the user's cache folder, unless the user has set one.

    A compiled program contains the arrays that it closes over, and the cache would write them to disk. So
    private data and keys must always be arguments. A run does not need the cache, so one that is damaged,
    full or read-only costs time and prints nothing.
    """
    import jax  # here, so that a command can import this module and still answer `--help` quickly

    if jax.config.values["jax_compilation_cache_dir"] is None:
        _use_default_folder(jax.config)
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        if jax.config.values["jax_compilation_cache_max_size"] != -1:
            _discard_unfinished(Path(folder))
        _discard_on_failure(Path(folder))


def _use_default_folder(config: Any) -> None:
    try:
        folder = platformdirs.user_cache_dir("dp-jax", ensure_exists=True)
    except OSError:  # a service account may have no home
        return
    config.update("jax_compilation_cache_dir", folder)
    config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if os.access(folder, os.W_OK):  # with a size limit, JAX writes a lock and an access time even to read
        config.update("jax_compilation_cache_max_size", _MAX_BYTES)


def _discard_unfinished(folder: Path) -> None:
    """Removes the entries that a killed run left without an access time.

    With a size limit, JAX writes an entry and then its time. One entry without a time fails all later writes.
    """
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)


def _discard_on_failure(folder: Path) -> None:
    """Removes a damaged entry when JAX warns of it. JAX gives no other sign, and never replaces the entry."""
    show_others = warnings.showwarning

    def show(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if failure := _FAILURE.match(str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{failure[1]}-*-cache"):
                    entry.unlink(missing_ok=True)
        else:
            show_others(message, *arguments, **options)

    warnings.showwarning = show
    warnings.filterwarnings("always", _FAILURE.pattern)
