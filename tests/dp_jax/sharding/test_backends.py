"""JAX_PLATFORMS without the CPU. A second CPU client stands in for the accelerator."""

import os
import subprocess
import sys

import jax
import pytest

from dp_jax._random import fresh_keys
from dp_jax._sharding import backends

PROGRAM = """
import jax, numpy as np
from jax._src import xla_bridge
xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client)
from dp_jax._random.fresh_keys import fresh_key
draw = jax.jit(fresh_key)
print(jax.devices()[0].client is xla_bridge.backends()["accelerator"], not np.array_equal(draw(), draw()))
"""


def test_the_cpu_is_added_and_the_accelerator_stays_the_default():
    environment = os.environ | {"JAX_PLATFORMS": "accelerator"}
    assert (
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True) == "True True\n"
    )


def test_a_start_without_the_cpu_is_named_where_the_cpu_is_needed(monkeypatch):
    def local_devices(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", local_devices)
    assert fresh_keys.fresh_key().shape == (8,)
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
        jax.jit(lambda: fresh_keys.fresh_key())()


@pytest.mark.parametrize("platforms", [None, "", "cpu", "cpu,cuda", "tpu,cpu"])
def test_a_choice_that_has_the_cpu_is_left_alone(platforms):
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", platforms)
    try:
        backends.keep_cpu()
        assert jax.config.values["jax_platforms"] == platforms
    finally:
        jax.config.update("jax_platforms", before)
