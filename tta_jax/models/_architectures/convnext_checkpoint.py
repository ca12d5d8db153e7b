"""How transformers and timm store a ConvNeXt."""

import re
from pathlib import Path
from typing import NamedTuple

from _dp_nn.tensor_map import Entries, Entry, TensorMap, block, conv2d, dense, norm
from tta_jax.models import _configs, _image_processors, _timm
from tta_jax.models._architecture import Architecture, Blueprint, Config
from tta_jax.models._architectures.convnext import ConvNeXt


class _Naming(NamedTuple):
    """What one library calls the parts of the stages."""

    stages: str
    downsampling: str
    blocks: str
    depthwise: str
    layer_scale: str
    layers: dict[str, str]  # by our names for the norm and the dense layers of a block


_TRANSFORMERS_NAMING = _Naming(
    stages="convnext.encoder.stages",
    downsampling="downsampling_layer",
    blocks="layers",
    depthwise="dwconv",
    layer_scale="layer_scale_parameter",
    layers={"norm": "layernorm", "mlp_in": "pwconv1", "mlp_out": "pwconv2"},
)
_TIMM_NAMING = _Naming(
    stages="stages",
    downsampling="downsample",
    blocks="blocks",
    depthwise="conv_dw",
    layer_scale="gamma",
    layers={"norm": "norm", "mlp_in": "mlp.fc1", "mlp_out": "mlp.fc2"},
)

# The first stage's width and the third stage's depth.
_TIMM_SIZES = {"tiny": (96, 9), "small": (96, 27), "base": (128, 27), "large": (192, 27), "xlarge": (256, 27)}
_TIMM_NAME = re.compile(rf"convnext_(?P<size>{'|'.join(_TIMM_SIZES)})")
_TIMM_FIXED: Config = {
    **dict.fromkeys(("conv_mlp", "head_norm_first", "use_grn"), (False,)),
    "conv_bias": (True,),
    "global_pool": ("avg", "fast", "fastavg"),
    "head_hidden_size": (0,),
    "kernel_sizes": (7, [7, 7, 7, 7]),
    "norm_eps": (1e-6,),
    "norm_layer": ("layernorm",),
    "output_stride": (32,),
    "patch_size": (4,),
    "stem_type": ("patch",),
}


def _stages(depths: tuple[int, ...], naming: _Naming) -> Entries:
    entries: Entries = {}
    for stage, depth in enumerate(depths):
        # A norm and a strided convolution open each stage. The first stage has neither.
        opening = f"{naming.stages}.{stage}.{naming.downsampling}"
        entries |= norm(f"stage_{stage}_norm", f"{opening}.0")
        entries |= conv2d(f"stage_{stage}_downsample", f"{opening}.1")
        for index in range(depth):
            ours, theirs = f"stage_{stage}_block_{index}", f"{naming.stages}.{stage}.{naming.blocks}.{index}"
            entries |= conv2d(f"{ours}/depthwise", f"{theirs}.{naming.depthwise}")
            entries |= block(ours, theirs, naming.layers)
            entries[f"{ours}/layer_scale"] = Entry((f"{theirs}.{naming.layer_scale}",))
    return entries


def _from_transformers(config: Config, folder: Path) -> Blueprint:
    labels = _configs.transformers_labels(config)
    module = ConvNeXt(
        classes=len(labels),
        patch=_configs.square_patch(config.get("patch_size", 4)),
        widths=tuple(config["hidden_sizes"]),
        depths=tuple(config["depths"]),
        layer_scale=config.get("layer_scale_init_value", 1e-6) > 0,
        final_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_configs.activation(config.get("hidden_act", "gelu")),
    )
    entries = {
        **conv2d("patches", "convnext.embeddings.patch_embeddings"),
        **norm("stem_norm", "convnext.embeddings.layernorm"),
        **norm("final_norm", "convnext.layernorm"),
        **dense("head", "classifier"),
        **_stages(module.depths, _TRANSFORMERS_NAMING),
    }
    preprocessing = _image_processors.read(folder, config, usual_class="ConvNext")
    return Blueprint(module, (TensorMap(entries),), preprocessing, labels)


def _from_timm(config: Config) -> Blueprint | None:
    if not (name := _TIMM_NAME.fullmatch(config["architecture"])):
        return None
    width, depth = _TIMM_SIZES[name["size"]]
    widths = [width, 2 * width, 4 * width, 8 * width]
    defaults = {"dims": widths, "depths": [3, 3, depth, 3], "act_layer": "gelu"}
    arguments = _timm.model_arguments(config)
    # Only for this argument does an explicit null differ from the default: it drops the layer scales.
    layer_scale = arguments.pop("ls_init_value", 1e-6) is not None
    settings = _timm.settings(arguments, defaults=defaults, fixed=_TIMM_FIXED)
    module = ConvNeXt(
        classes=config["num_classes"],
        patch=4,
        widths=tuple(settings["dims"]),
        depths=tuple(settings["depths"]),
        layer_scale=layer_scale,
        final_epsilon=1e-6,
        activation=_configs.activation(settings["act_layer"]),
    )
    entries = {
        **conv2d("patches", "stem.0"),
        **norm("stem_norm", "stem.1"),
        **norm("final_norm", "head.norm"),
        **dense("head", "head.fc"),
        **_stages(module.depths, _TIMM_NAMING),
    }
    return _timm.blueprint(config, module, entries)


CONVNEXT = Architecture(model_type="convnext", from_transformers=_from_transformers, from_timm=_from_timm)
