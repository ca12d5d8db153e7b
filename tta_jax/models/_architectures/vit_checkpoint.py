"""How transformers and timm store a ViT."""

import re
from pathlib import Path

from _dp_nn.tensor_map import Entries, Entry, TensorMap, block, conv2d, dense, norm
from tta_jax.models import _configs, _image_processors, _timm
from tta_jax.models._architecture import Architecture, Blueprint, Config
from tta_jax.models._architectures.vit import ViT
from tta_jax.models._preprocessing import pair

# Our names for the layers of a block, and those that `save_pretrained` writes by default.
_SAVED_QKV = ("attention.attention.query", "attention.attention.key", "attention.attention.value")
_SAVED_BLOCK = {
    "attention_norm": "layernorm_before",
    "attention_out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}
# The names of transformers 5's modules, and so of a `state_dict`.
_MODULE_QKV = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
_MODULE_BLOCK = dict(_SAVED_BLOCK, attention_out="attention.o_proj", mlp_in="mlp.fc1", mlp_out="mlp.fc2")
_TIMM_BLOCK = {
    "attention_norm": "norm1",
    "attention_out": "attn.proj",
    "mlp_norm": "norm2",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
}

# Width, depth and heads.
_TIMM_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
_TIMM_NAME = re.compile(rf"(?:vit|deit)_(?P<size>{'|'.join(_TIMM_SIZES)})_patch(?P<patch>\d+)_\d+")
_TIMM_FIXED: Config = {
    **dict.fromkeys(("class_token", "final_norm", "proj_bias"), (True,)),
    **dict.fromkeys(("dynamic_img_pad", "fc_norm", "no_embed_class", "pre_norm", "use_naflex"), (False,)),
    **dict.fromkeys(("qk_norm", "scale_attn_norm", "scale_mlp_norm"), (False,)),
    "global_pool": ("token",),
    "init_values": (0,),
    "norm_layer": ("layernorm",),
    "pos_embed": ("learn",),
    "reg_tokens": (0,),
}


def _blocks(depth: int, prefix: str, names: dict[str, str], qkv: tuple[str, ...]) -> Entries:
    entries: Entries = {}
    for index in range(depth):
        ours, theirs = f"block_{index}", f"{prefix}.{index}"
        entries |= block(ours, theirs, names)
        entries |= dense(f"{ours}/qkv", *(f"{theirs}.{name}" for name in qkv))
    return entries


def _from_transformers(config: Config, folder: Path) -> Blueprint:
    labels = _configs.transformers_labels(config)
    module = ViT(
        classes=len(labels),
        patch=_configs.square_patch(config["patch_size"]),
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        qkv_bias=config.get("qkv_bias", True),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_configs.activation(config.get("hidden_act", "gelu")),
    )
    entries = {
        "class_token": Entry(("vit.embeddings.cls_token",)),
        "positions": Entry(("vit.embeddings.position_embeddings",)),
        **conv2d("patches", "vit.embeddings.patch_embeddings.projection"),
        **norm("final_norm", "vit.layernorm"),
        **dense("head", "classifier"),
    }
    namings = (
        _blocks(module.depth, "vit.encoder.layer", _SAVED_BLOCK, _SAVED_QKV),
        _blocks(module.depth, "vit.layers", _MODULE_BLOCK, _MODULE_QKV),
    )
    tensor_maps = tuple(TensorMap(entries | blocks, unused=("vit.pooler.",)) for blocks in namings)
    shape = pair(config["image_size"])
    preprocessing = _image_processors.read(folder, config, usual_class="ViT", shape=shape)
    return Blueprint(module, tensor_maps, preprocessing, labels)


def _from_timm(config: Config) -> Blueprint | None:
    if not (name := _TIMM_NAME.fullmatch(config["architecture"])):
        return None
    width, depth, heads = _TIMM_SIZES[name["size"]]
    sizes = {"patch_size": int(name["patch"]), "embed_dim": width, "depth": depth, "num_heads": heads}
    defaults = {**sizes, "mlp_ratio": 4, "qkv_bias": True, "act_layer": "gelu"}
    settings = _timm.settings(_timm.model_arguments(config), defaults=defaults, fixed=_TIMM_FIXED)
    module = ViT(
        classes=config["num_classes"],
        patch=_configs.square_patch(settings["patch_size"]),
        width=settings["embed_dim"],
        depth=settings["depth"],
        heads=settings["num_heads"],
        hidden=int(settings["embed_dim"] * settings["mlp_ratio"]),
        qkv_bias=settings["qkv_bias"],
        norm_epsilon=1e-6,
        activation=_configs.activation(settings["act_layer"]),
    )
    entries = {
        "class_token": Entry(("cls_token",)),
        "positions": Entry(("pos_embed",)),
        **conv2d("patches", "patch_embed.proj"),
        **norm("final_norm", "norm"),
        **dense("head", "head"),
        **_blocks(module.depth, "blocks", _TIMM_BLOCK, qkv=("attn.qkv",)),
    }
    return _timm.blueprint(config, module, entries)


VIT = Architecture(model_type="vit", from_transformers=_from_transformers, from_timm=_from_timm)
