"""A checkpoint's PyTorch module, as transformers or timm builds it. No code of the checkpoint's own runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from _dp_nn.graphs import export, transformers_modules
from tta_jax.models import _timm
from tta_jax.models._architecture import Config

# The settings in timm's `pretrained_cfg` that bear on building a model. Others name files to fetch.
_TIMM_BUILDING = ("input_size", "fixed_input_size", "first_conv", "classifier")
_PRETRAINING_PARTS = ("pooler", "mask_token")  # a classifier may keep them, and has no use for them


def build(config: Config, tensors: Mapping[str, Any]) -> Any:
    """The module, in float32 and in evaluation mode, with these tensors loaded by the library's own rules."""
    from_library = _from_timm if _timm.wrote(config) else _from_transformers
    try:
        return from_library(config, tensors).float().eval()
    except ValueError:
        raise
    except Exception as error:  # the libraries check few of their settings, and fail in many ways
        raise ValueError(f"its library could not build it: {export.first_cause(error)}") from error


def _from_timm(config: Config, tensors: Mapping[str, Any]) -> Any:
    timm, name = export.require("timm"), config["architecture"]
    if ":" in name or not timm.is_model(name):  # a prefix with a colon would load another checkpoint
        raise ValueError(f"timm {timm.__version__} has no architecture '{name}'")
    stored = {key: value for key, value in config["pretrained_cfg"].items() if key in _TIMM_BUILDING}
    state = {key.removeprefix(_timm.WRAPPER_PREFIX): tensor for key, tensor in tensors.items()}
    classes = {"num_classes": config["num_classes"]}
    arguments = {**(config.get("model_args") or {}), **classes, "device": None, "dtype": None}
    if channels := arguments.setdefault("in_chans", stored["input_size"][0]):
        stored["input_size"] = (channels, *stored["input_size"][1:])
    return timm.create_model(
        name,
        pretrained=True,
        pretrained_cfg={**stored, **classes, "state_dict": state},
        # Given here, these two cannot come from the checkpoint's arguments, where they could name any file.
        pretrained_cfg_overlay=None,
        checkpoint_path=None,
        **arguments,
    )


def _from_transformers(config: Config, tensors: Mapping[str, Any]) -> Any:
    _, transformers = export.require("torch"), export.require("transformers")
    classifiers, kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, config["model_type"]
    if kind not in transformers.CONFIG_MAPPING or transformers.CONFIG_MAPPING[kind] not in classifiers:
        raise ValueError(f"transformers {transformers.__version__} has no image classifier of type '{kind}'")
    settings = transformers.CONFIG_MAPPING[kind].from_dict({**config, "return_dict": True})
    classes = classifiers[type(settings)]
    classes = classes if isinstance(classes, tuple | list) else [classes]
    named = [each for each in classes if each.__name__ in (config.get("architectures") or ())]
    module, left_over = transformers_modules.build((named or classes)[0], settings, tensors)
    _refuse_left_over(left_over, tensors)
    return module


def _refuse_left_over(names: Iterable[str], tensors: Mapping[str, Any]) -> None:
    """Weights that the module has no place for mean that the configuration describes another model."""
    integers = {name.split(".")[-1] for name, tensor in tensors.items() if not tensor.is_floating_point()}
    for name in sorted(names):  # as the library has renamed them
        if name.split(".")[-1] not in integers and not set(name.split(".")).intersection(_PRETRAINING_PARTS):
            raise ValueError(f"the tensor {name} has no place in the model that its settings describe")
