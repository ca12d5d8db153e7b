"""The commands' cache of compiled programs, when it is damaged or cannot be written."""

import os
import resource
import warnings

import jax
import numpy as np
import platformdirs
import pytest
from jax._src import compiler, lru_cache
from jax.experimental.compilation_cache import compilation_cache

from _dp_nn import compile_cache

SETTINGS = (
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs one program as a new command would. Returns whether it was compiled, and the warnings shown."""
    before, compiled = {name: jax.config.values[name] for name in SETTINGS}, []
    compile_ = compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *a: compiled.append(1) or compile_(*a))
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda *_, **__: str(tmp_path))

    def reset(settings):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def run(factor=2, chosen_folder=None):
        reset(dict(zip(SETTINGS, (chosen_folder, -1, 0), strict=True)))
        compiled.clear()
        with warnings.catch_warnings(record=True) as shown:
            compile_cache.enable()
            assert jax.jit(lambda x: x * factor)(np.float32(3)).item() == 3 * factor
            warnings.warn("another warning", stacklevel=1)
        *others, last = (str(warning.message) for warning in shown)
        assert last == "another warning"
        return bool(compiled), others

    yield run
    reset(before)


@pytest.mark.parametrize("own_folder", [False, True])
@pytest.mark.parametrize("kept", [0, 100])
def test_an_entry_that_was_cut_short_is_replaced(start, tmp_path, kept, own_folder):
    folder = str(tmp_path) if own_folder else None
    start(chosen_folder=folder)
    os.truncate(*tmp_path.glob("*-cache"), kept)
    assert [start(chosen_folder=folder) for _ in range(2)] == [(True, []), (False, [])]


def test_a_kill_between_an_entry_and_its_time_does_not_stop_other_entries(start, tmp_path):
    (tmp_path / "jit_other-0123-cache").write_bytes(b"x")
    assert [start(), start()] == [(True, []), (False, [])]


def test_a_full_disk_leaves_no_part_of_an_entry(start, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        outcome = start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome, list(tmp_path.glob("*-cache"))) == ((True, []), [])


def test_a_read_only_cache_is_read_and_prints_nothing(start, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    start()
    # Permissions do not bind root, so the refusals are simulated.
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(lru_cache.filelock.FileLock, "acquire", refuse)
    monkeypatch.setattr(lru_cache.LRUCache, "put", refuse)
    assert [start(), start(factor=5)] == [(False, []), (True, [])]
