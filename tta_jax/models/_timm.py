"""What the checkpoints of timm have in common. Their config names an architecture, not its sizes."""

import math
from typing import Any, Literal

import flax.linen as nn
from PIL import Image

from _dp_nn.tensor_map import Entries, TensorMap
from tta_jax.models import _configs
from tta_jax.models._architecture import Blueprint, Config, OtherVariant
from tta_jax.models._preprocessing import Preprocessing, pair

# Model arguments that leave a trained model's function as it is, or that `preprocessing` reads.
_HARMLESS = {
    *("drop_rate", "drop_path_rate", "attn_drop_rate", "patch_drop_rate", "pos_drop_rate", "proj_drop_rate"),
    *("fix_init", "head_init_scale", "weight_init"),
    *("device", "dtype", "exportable", "no_jit", "out_indices", "scriptable"),
    *("dynamic_img_size", "pool_include_prefix"),
    *("img_size", "in_chans", "num_classes"),
}
_PROPORTIONS: dict[str, Literal["cover", "fit"] | None] = {"center": "cover", "border": "fit", "squash": None}
WRAPPER_PREFIX = "timm_model."  # on the tensors of a timm model inside transformers' TimmWrapper


def wrote(config: Config) -> bool:
    """Whether this `config.json` is timm's."""
    return "pretrained_cfg" in config


def model_arguments(config: Config) -> dict[str, Any]:
    """The arguments with which timm builds the model, beyond those that its architecture's name implies."""
    return {"global_pool": config.get("global_pool"), **(config.get("model_args") or {})}


def settings(arguments: Config, *, defaults: Config, fixed: Config) -> Config:
    """`defaults`, as the model's `arguments` override them.

    `fixed` holds the arguments that select variants, each with the values that select the plain
    architecture. Any other argument or value raises `OtherVariant`.
    """
    given = {key: value for key, value in arguments.items() if value is not None and key not in _HARMLESS}
    for key, value in given.items():
        if key not in defaults and value not in fixed.get(key, ()):
            raise OtherVariant
    return {**defaults, **given}


def blueprint(config: Config, module: nn.Module, entries: Entries) -> Blueprint:
    tensor_map = TensorMap(entries)
    tensor_maps = (tensor_map, tensor_map.prefixed(WRAPPER_PREFIX))
    return Blueprint(module, tensor_maps, preprocessing(config), _configs.timm_labels(config))


def preprocessing(config: Config) -> Preprocessing:
    """The evaluation transform of the model whose `config.json` is `config`."""
    stored, arguments = config["pretrained_cfg"], model_arguments(config)
    channels, height, width = stored["input_size"]
    if arguments.get("img_size") and stored.get("fixed_input_size") and not arguments.get("dynamic_img_size"):
        height, width = pair(arguments["img_size"])
    mode, share = stored.get("crop_mode") or "center", stored.get("crop_pct") or 0.875
    if mode not in _PROPORTIONS:
        raise ValueError(f"the crop mode '{mode}' is not supported")
    resize = math.floor(height / share), math.floor(width / share)
    return Preprocessing(
        shape=(height, width),
        channels=arguments.get("in_chans") or channels,
        resize=resize[0] if mode == "center" and resize[0] == resize[1] else resize,
        proportions=_PROPORTIONS[mode],
        padding=tuple(round(255 * value) for value in stored["mean"]) if mode == "border" else 0,
        resample=Image.Resampling[(stored.get("interpolation") or "bicubic").upper()],
        rescale=1 / 255,
        mean=stored["mean"],
        std=stored["std"],
        round_margins=True,
    )
