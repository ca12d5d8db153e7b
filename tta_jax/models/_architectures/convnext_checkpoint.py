"""How transformers and timm store a ConvNeXt."""

import re
from pathlib import Path

from _dp_nn.tensor_map import Entries, Entry, TensorMap, block, conv2d, dense, norm
from tta_jax.models import _configs, _image_processors, _timm
from tta_jax.models._architecture import Architecture, Blueprint, Config
from tta_jax.models._architectures.convnext import ConvNeXt

# Our names for the norm and the dense layers of a block, and each library's.
_TRANSFORMERS_BLOCK = {"norm": "layernorm", "mlp_in": "pwconv1", "mlp_out": "pwconv2"}
_TIMM_BLOCK = {"norm": "norm", "mlp_in": "mlp.fc1", "mlp_out": "mlp.fc2"}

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


def _downsampling(stage: int, theirs: str) -> Entries:
    """The norm and the strided convolution that open a stage. The first stage has neither."""
    return norm(f"stage_{stage}_norm", f"{theirs}.0") | conv2d(f"stage_{stage}_downsample", f"{theirs}.1")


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
    }
    for stage, depth in enumerate(module.depths):
        entries |= _downsampling(stage, f"convnext.encoder.stages.{stage}.downsampling_layer")
        for index in range(depth):
            ours, theirs = f"stage_{stage}_block_{index}", f"convnext.encoder.stages.{stage}.layers.{index}"
            entries |= conv2d(f"{ours}/depthwise", f"{theirs}.dwconv")
            entries |= block(ours, theirs, _TRANSFORMERS_BLOCK)
            entries[f"{ours}/layer_scale"] = Entry((f"{theirs}.layer_scale_parameter",))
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
    }
    for stage, depth in enumerate(module.depths):
        entries |= _downsampling(stage, f"stages.{stage}.downsample")
        for index in range(depth):
            ours, theirs = f"stage_{stage}_block_{index}", f"stages.{stage}.blocks.{index}"
            entries |= conv2d(f"{ours}/depthwise", f"{theirs}.conv_dw")
            entries |= block(ours, theirs, _TIMM_BLOCK)
            entries[f"{ours}/layer_scale"] = Entry((f"{theirs}.gamma",))
    return _timm.blueprint(config, module, entries)


CONVNEXT = Architecture(
    name="ConvNeXt", model_type="convnext", from_transformers=_from_transformers, from_timm=_from_timm
)
