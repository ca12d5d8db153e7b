"""Keeping JAX's CPU backend beside an accelerator. Host callbacks and float64 work need it."""

import jax


def keep_cpu() -> None:
    """Adds the CPU to a list such as JAX_PLATFORMS=cuda. It goes last, so the default device is unchanged."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def cpu_device() -> jax.Device:
    """This process's first CPU device. Raises if JAX started without one, as it may before `keep_cpu`."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "dp-jax needs JAX's CPU backend beside the accelerator, but JAX started without it; "
            "list it last, as in JAX_PLATFORMS=cuda,cpu"
        ) from error
