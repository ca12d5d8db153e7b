"""The preprocessing of transformers' image processors, as their Pillow backend computes it.

A saved processor names its class, and the class gives the meaning of `size` and any setting left out.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Resampling

from _dp_io import files
from tta_jax.models._preprocessing import Preprocessing, Size, pair

Settings = Mapping[str, Any]

FILES = _ALONE, _NESTED = ("preprocessor_config.json", "processor_config.json")

_COMMON = {
    "do_resize": True,
    "size": (224, 224),
    "default_to_square": True,  # otherwise a size of one number is the length of the shorter side
    "resample": Resampling.BICUBIC,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_IMAGENET_COLOURS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_BY_SHORTER_SIDE = {"default_to_square": False, "do_center_crop": True}
_CLIP = {"size": {"shortest_edge": 224}, **_BY_SHORTER_SIDE, **_CLIP_COLOURS}
_MOBILENET = {"size": {"shortest_edge": 256}, "resample": Resampling.BILINEAR, **_BY_SHORTER_SIDE}
_LEVIT = {"size": {"shortest_edge": 224}, **_BY_SHORTER_SIDE, **_IMAGENET_COLOURS}
# Where each class's defaults differ from the common ones.
_CLASSES: dict[str, Settings] = {
    "Beit": {},
    "Bit": _CLIP,
    "Blip": {"size": (384, 384), **_CLIP_COLOURS},
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": {"shortest_edge": 384}, "default_to_square": False},
    "DeiT": {"size": (256, 256), "do_center_crop": True},
    "EfficientNet": {"size": (346, 346), "crop_size": 289, "include_top": True},
    "Levit": _LEVIT,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": {"size": 224, "crop_size": 256, "do_flip_channel_order": True, **_BY_SHORTER_SIDE},
    "PoolFormer": {"crop_pct": 0.9, **_LEVIT},
    "Pvt": _IMAGENET_COLOURS,
    "Segformer": {"size": (512, 512), "resample": Resampling.BILINEAR, **_IMAGENET_COLOURS},
    "Siglip": {"default_to_square": False},
    "ViT": {"resample": Resampling.BILINEAR},
}
# The steps that a class lacks, whatever its file says.
_IGNORED: dict[str, Settings] = {"MobileViT": {"do_normalize": False}, "Segformer": {"do_center_crop": False}}
# The types of model for which transformers takes a class that is neither ViT's nor named as they are.
_BORROWERS = {
    "Beit": ("data2vec-vision",),
    "Bit": ("dinov2", "dinov2_with_registers", "focalnet", "hiera"),
    "CLIP": ("metaclip_2",),
    "ConvNext": ("convnextv2", "cvt", "regnet", "resnet"),
    "MobileViT": ("mobilevitv2",),
    "Pvt": ("pvt_v2",),
}
_CLASS_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
_CONVNEXT_CROP_SHARE = 0.875
_CONVNEXT_SQUASHES_FROM = 384  # pixels a side
_LEVIT_ENLARGEMENT = 256 / 224


def usual_class(model_type: str) -> str:
    """The class of processor that goes with this type of model, for a checkpoint that names none."""
    for kind in _CLASSES:
        if model_type.replace("_", "") == kind.lower() or model_type in _BORROWERS.get(kind, ()):
            return kind
    return "ViT"


def read(folder: Path, config: Settings, *, usual_class: str, shape: Size | None = None) -> Preprocessing:
    """The preprocessing of the model in `folder`, whose `config.json` is `config`.

    `usual_class` applies if no file names one. `shape` is the only size that the model takes, if it has one.
    """
    return from_settings(_stored(folder), config, usual_class=usual_class, shape=shape)


def from_settings(
    stored: Settings, config: Settings, *, usual_class: str, shape: Size | None = None
) -> Preprocessing:
    """As `read`, given what the processor's file holds."""
    named = _class_of(stored, config)
    kind = named or usual_class
    settings = {**_COMMON, **_CLASSES[kind], **stored, **_IGNORED.get(kind, {})}
    resize, crops = _resize_and_crops(kind, settings)
    if resize is None and not crops:
        resize = shape  # the model would reject any other size, so no usable image changes
    output = crops[-1] if crops else (resize or pair(_size(settings, "size")))
    if not isinstance(output, tuple):
        raise ValueError(
            f"its {kind} processor keeps each image's proportions, but all inputs must have one size; "
            "set do_center_crop and crop_size"
        )
    if shape and output != shape:
        raise ValueError(f"its preprocessing gives images of size {output}, but the model takes {shape}")
    if settings.get("do_pad") and settings.get("pad_size") and _size(settings, "pad_size") != output:
        raise ValueError(f"its processor's pad_size={settings['pad_size']} is not supported")
    mean, std = _mean_and_deviation(kind, settings)
    return Preprocessing(
        shape=output,
        channels=config.get("num_channels", 3),
        resize=resize,
        first_crop=crops[0] if len(crops) > 1 else None,
        require_shape=resize is None and not crops,
        resample=Resampling.BILINEAR if settings["resample"] is None else settings["resample"],
        rescale=settings["rescale_factor"] if settings["do_rescale"] else 1.0,
        mean=mean,
        std=std,
        bgr=bool(settings.get("do_flip_channel_order")) and named in (None, "MobileViT"),
    )


def _mean_and_deviation(kind: str, settings: Settings) -> tuple[Any, Any]:
    mean, std = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0.0, 1.0)
    if kind == "EfficientNet":
        if settings["do_rescale"] and settings.get("rescale_offset"):
            mean = np.add(mean, 1).tolist()
        if settings["include_top"]:  # it then divides by the deviation once more
            std = np.multiply(std, settings["image_std"]).tolist()
    return mean, std


def _stored(folder: Path) -> Settings:
    """As in transformers, settings nested in a whole processor's file take precedence."""
    nested = files.read_json(folder / _NESTED).get("image_processor") if (folder / _NESTED).exists() else None
    return files.read_json(folder / _ALONE) if nested is None else dict(nested)


def _class_of(stored: Settings, config: Settings) -> str | None:
    """The key in `_CLASSES` of the class that the checkpoint names, if it names one."""
    for source in (stored, config):
        if {"AutoImageProcessor", "AutoFeatureExtractor"} & set(source.get("auto_map") or ()):
            raise ValueError(
                f"its image processor is code of its own, which is never run: {source['auto_map']}"
            )
        if name := source.get("image_processor_type") or source.get("feature_extractor_type"):
            if (kind := _CLASS_SUFFIX.sub("", name)) not in _CLASSES:
                raise ValueError(
                    f"its image processor {name} is not supported; use one of {', '.join(_CLASSES)}"
                )
            return kind
    return None


def _resize_and_crops(kind: str, settings: Settings) -> tuple[Size | int | None, list[Size]]:
    if settings.get("use_square_size"):  # versions of transformers disagree on the side of that square
        raise ValueError("its processor's use_square_size is not supported; give size a height and a width")
    crops = [pair(_size(settings, "crop_size"))] if settings["do_center_crop"] else []
    if not settings["do_resize"]:
        return None, crops
    size = _size(settings, "size")
    if kind == "Levit" and isinstance(size, int):
        return int(_LEVIT_ENLARGEMENT * size), crops
    if kind == "PoolFormer" and settings["crop_pct"]:
        height, width = (int(side / settings["crop_pct"]) for side in pair(size))
        return height if len(set(pair(size))) == 1 else (height, width), crops
    if kind != "ConvNext":
        return size, crops
    if not isinstance(size, int):
        raise ValueError(f"its ConvNext processor needs a size with shortest_edge, not {settings['size']}")
    if size >= _CONVNEXT_SQUASHES_FROM:
        return pair(size), crops
    return int(size / (settings.get("crop_pct") or _CONVNEXT_CROP_SHARE)), [pair(size), *crops]


def _size(settings: Settings, name: str) -> Size | int:
    """The setting `name` as (height, width), or as the length of the shorter side."""
    size = settings[name]
    if isinstance(size, int) and name == "size" and not settings["default_to_square"]:
        return size
    if isinstance(size, int | list | tuple):
        return pair(size)
    sides = {key: side for key, side in dict(size or {}).items() if side is not None}
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    if sides.keys() == {"shortest_edge"} and name == "size":
        return int(sides["shortest_edge"])
    raise ValueError(f"its processor's {name}={size} is not supported; give it a height and a width")
