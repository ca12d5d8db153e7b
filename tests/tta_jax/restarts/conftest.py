import contextlib
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tta_jax
from accounting._ledger import store
from tta_jax._commands import outputs
from tta_jax._restarts.journal import Journal

DATA = Path(__file__).parent / "data"


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _in_a_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "model", "model")


@pytest.fixture(scope="session")
def classifier():
    """A linear model of 2 x 2 colour images with 50 classes, so that a window has 64 records."""
    return tta_jax.load_classifier(DATA / "model")


@pytest.fixture(scope="session")
def images():
    return [Image.fromarray(x) for x in np.random.default_rng(0).integers(0, 256, (200, 2, 2, 3), np.uint8)]


@pytest.fixture
def killed_at():
    """A context whose process dies at one moment: just before or after one of its writes to disk.

    From then on, nothing more is written. It yields a list, which stays empty if that moment never came.
    """

    @contextlib.contextmanager
    def context(moment):
        moments, dead = itertools.count(), []

        def check():
            if dead or next(moments) == moment:
                dead.append(True)
                raise Killed

        def guarded(write):
            def run(*arguments, **options):
                check()
                write(*arguments, **options)
                check()

            return run

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
            for owner, name in [(Journal, "commit"), (store.Book, "commit"), (outputs, "write_model")]:
                patch.setattr(owner, name, guarded(getattr(owner, name)))
            yield dead

    return context
