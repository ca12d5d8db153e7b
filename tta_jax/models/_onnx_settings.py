"""What a bare ONNX file does not say: its labels, and how its images are prepared."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from _dp_io import checkpoints, checks
from tta_jax.models import _image_processors
from tta_jax.models._preprocessing import Size

Numbers = float | Sequence[float] | str  # a string holds them with commas between, as a flag does


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxSettings:
    """`load_classifier` describes the fields. They become the files that Optimum would have written."""

    labels: str | Path | Sequence[str] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    rescale: float | None = None
    image_size: Numbers | None = None
    resize: int | None = None
    bgr: bool = False

    def is_empty(self) -> bool:
        return all(value is None or value is False for value in vars(self).values())

    def replacing(self, settings: dict[str, Any], size: Size | None) -> dict[str, Any]:
        """`settings`, by file name, with these in their place. `size` is the one that the graph fixes."""
        settings = dict(settings)
        if self.labels is not None:
            names = _label_names(self.labels)
            config = dict(settings.get(checkpoints.CONFIG, {}))
            config.pop("label_names", None)
            settings[checkpoints.CONFIG] = config | {
                "id2label": {str(index): name for index, name in enumerate(names)},
                "label2id": {name: index for index, name in enumerate(names)},
            }
        describes_pixels = not dataclasses.replace(self, labels=None, image_size=None).is_empty()
        if describes_pixels or (self.image_size is not None and settings.keys() & {*_image_processors.FILES}):
            alone, nested = _image_processors.FILES
            settings.pop(nested, None)
            settings[alone] = self._processor(
                size if size and self.image_size is None else self.required_size()
            )
        return settings

    def required_size(self) -> Size:
        if self.image_size is None:
            raise ValueError(
                "it takes images of any size; give --image-size, the size that it was trained on"
            )
        sides = _numbers("--image-size", self.image_size)
        if len(sides) > 2 or not all(side.is_integer() for side in sides):
            raise ValueError(f"--image-size takes one whole number, or HEIGHT,WIDTH; got {self.image_size}")
        return int(sides[0]), int(sides[-1])

    def _processor(self, size: Size) -> dict[str, Any]:
        if self.mean is None or self.std is None:
            raise ValueError(
                "give both --mean and --std, as 0 and 1 if the model takes its pixels as they are"
            )
        sides = {"height": size[0], "width": size[1]}
        mean, std = (_numbers(*flag) for flag in {"--mean": self.mean, "--std": self.std}.items())
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "size": sides,
            "resample": Image.Resampling.BILINEAR,
            "rescale_factor": 1 / 255 if self.rescale is None else checks.positive("--rescale", self.rescale),
            "image_mean": mean if len(mean) > 1 else mean[0],
            "image_std": std if len(std) > 1 else std[0],
        }
        if self.resize is not None:
            processor |= {
                "image_processor_type": "BitImageProcessor",
                "size": {"shortest_edge": checks.integer("--resize", self.resize, least=max(size))},
                "do_center_crop": True,
                "crop_size": sides,
            }
        if self.bgr:  # none of transformers' processors both reverses the channels and normalises
            del processor["image_processor_type"]
            processor["do_flip_channel_order"] = True
        return processor


def _numbers(flag: str, value: Numbers) -> list[float]:
    try:
        return [float(number) for number in (value.split(",") if isinstance(value, str) else np.ravel(value))]
    except ValueError:
        raise ValueError(f"{flag} takes numbers with commas between them, got {value!r}") from None


def _label_names(labels: str | Path | Sequence[str]) -> list[str]:
    if not isinstance(labels, str | Path):
        return [str(label) for label in labels]
    try:
        lines = Path(labels).read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{labels} is not UTF-8 text; --labels takes one name on each line") from None
    return [line.strip() for line in lines]
