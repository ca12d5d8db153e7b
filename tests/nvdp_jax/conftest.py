import shutil
from pathlib import Path

import jax
import pytest


@pytest.fixture
def _workplace(tmp_path, monkeypatch):
    """A working folder that holds the tiny encoders and the stored samples."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data", tmp_path / "work"))
    # These models are so small that optimising their programs takes longer than running them.
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
