"""The classifiers that can be loaded.

To add one, put two files in `_architectures/`: NAME.py with its Flax module, and NAME_checkpoint.py with its
`Architecture`. Then list that here. The names of a module's layers decide how they are treated: blocks have
"block_" and a number in their names, normalisation layers end in "norm", and the last is "final_norm".
`_precision.py` lists the dense layers that may run in bfloat16.
"""

from pathlib import Path

from tta_jax.models._architecture import Blueprint, Config
from tta_jax.models._architectures.convnext_checkpoint import CONVNEXT
from tta_jax.models._architectures.vit_checkpoint import VIT

ARCHITECTURES = (VIT, CONVNEXT)


def blueprint(config: Config, folder: Path) -> Blueprint:
    """The model that `config`, the `config.json` in `folder`, describes."""
    if "pretrained_cfg" in config:  # only timm writes it
        name = config["architecture"]
        for architecture in ARCHITECTURES:
            if found := architecture.from_timm(config):
                return found
    else:
        name = config.get("model_type")
        for architecture in ARCHITECTURES:
            if architecture.model_type == name:
                return architecture.from_transformers(config, folder)
    supported = " or ".join(architecture.name for architecture in ARCHITECTURES)
    raise ValueError(f"the architecture '{name}' is not supported; use a plain {supported}")
