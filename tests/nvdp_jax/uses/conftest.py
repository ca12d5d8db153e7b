import numpy as np
import pytest


@pytest.fixture
def tickets():
    """Makes columns like those that the stored version 2 models were trained on."""

    def make(rows, shares=(1 / 3,) * 3, seed=1):
        random = np.random.default_rng(seed)
        topic, urgent = random.choice(3, rows, p=shares), random.integers(2, size=rows)
        signal = np.hstack([3 * np.eye(3)[topic], 3 * np.eye(2, 3)[urgent]])
        return {
            "vector": np.float32(signal + random.normal(size=(rows, 6))),
            "topic": np.array(["bills", "bugs", "praise"])[topic],
            "urgent": np.array(["no", "yes"])[urgent],
        }

    return make
