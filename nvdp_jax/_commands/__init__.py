"""The commands of `nvdp`. Whatever needs JAX or NumPy is imported on first use, so that `--help` is quick."""
