import pytest

import tta_jax


@pytest.fixture(scope="session")
def classifier(golden):
    return tta_jax.load_classifier(golden / "hf_vit")


@pytest.fixture
def contents(photos):
    """The bytes of each photo, by its name in the folder."""
    return {path.relative_to(photos).as_posix(): path.read_bytes() for path in sorted(photos.rglob("*.png"))}
