"""The classifiers that have Flax modules of our own, which are tuned for speed. All others are exported.

To add one, put two files in `_architectures/`: NAME.py with its Flax module, and NAME_checkpoint.py with its
`Architecture`. Then list that here. The names of a module's layers decide how they are treated: blocks have
"block_" and a number in their names, normalisation layers end in "norm", and the last is "final_norm".
`_precision.py` lists the dense layers that may run in bfloat16.
"""

import contextlib
from pathlib import Path

from tta_jax.models import _timm
from tta_jax.models._architecture import Blueprint, Config, OtherVariant
from tta_jax.models._architectures.convnext_checkpoint import CONVNEXT
from tta_jax.models._architectures.vit_checkpoint import VIT

ARCHITECTURES = (VIT, CONVNEXT)


def blueprint(config: Config, folder: Path) -> Blueprint | None:
    """The model that `config`, the `config.json` in `folder`, describes, if it is one of these."""
    with contextlib.suppress(OtherVariant):
        for architecture in ARCHITECTURES:
            if _timm.wrote(config):
                if found := architecture.from_timm(config):
                    return found
            elif architecture.model_type == config["model_type"]:
                return architecture.from_transformers(config, folder)
    return None
