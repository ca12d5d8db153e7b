"""From a photo to a model's input, by the recipe stored with its checkpoint."""

import dataclasses
from typing import Any, Literal

import numpy as np
from PIL import Image

from tta_jax._images.appearance import as_shown

Size = tuple[int, int]  # height and width

MAX_PIXELS = 120_000_000
_MAX_SIDE = 4096  # of a model's input
MAX_ASPECT = 200  # resizing a thinner strip by its short side would take gigabytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize, crop the centre to `shape`, rescale and normalise. A crop pads a smaller image."""

    shape: Size
    channels: int
    resize: Size | int | None  # a single number is the length of the shorter side
    proportions: Literal["cover", "fit"] | None = None  # kept, so the image covers `resize` or fits in it
    padding: tuple[int, ...] | int = 0  # its colour
    first_crop: Size | None = None  # a crop of the centre that comes before the one to `shape`
    require_shape: bool = False  # for a recipe that neither resizes nor crops
    resample: int
    rescale: float
    mean: Any  # one number, or one for each channel
    std: Any
    bgr: bool = False  # the channels are reversed before the mean and the deviation apply
    round_margins: bool = False  # torchvision rounds half an odd margin to even; transformers rounds down

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise ValueError(f"it takes {self.channels} channels, but images are read as grey or as RGB")
        if {np.size(self.mean), np.size(self.std)} - {1, self.channels}:
            raise ValueError(f"its preprocessing's mean and deviation do not fit {self.channels} channels")
        divisors = np.array([self.rescale, *np.ravel(self.std)], float)
        if not (np.isfinite([*divisors, *np.ravel(self.mean)]).all() and (divisors > 0).all()):
            raise ValueError("its preprocessing needs a finite mean, and a positive scale and deviation")
        sizes = [pair(size) for size in (self.shape, self.resize, self.first_crop) if size is not None]
        if not all(0 < side <= _MAX_SIDE for size in sizes for side in size):
            raise ValueError(f"its preprocessing's sizes must be from 1 to {_MAX_SIDE} pixels")
        Image.Resampling(self.resample)  # raises ValueError for a filter that Pillow does not have

    def __call__(self, image: Image.Image) -> np.ndarray:
        """One image as float32[height, width, channels]. It never depends on other images."""
        check_size(image.height, image.width)  # before it is decoded
        image = as_shown(image).convert("L" if self.channels == 1 else "RGB")
        height, width = self._resized(image.height, image.width)
        image = image.resize((width, height), self.resample)
        for height, width in filter(None, (self.first_crop, self.shape)):
            top, left = self._margin(image.height - height), self._margin(image.width - width)
            cropped = Image.new(image.mode, (width, height), self.padding)
            cropped.paste(image, (-left, -top))
            image = cropped
        pixels = np.asarray(image).reshape(*self.shape, self.channels)
        if self.bgr:
            pixels = pixels[..., ::-1]
        return ((pixels * self.rescale - self.mean) / self.std).astype(np.float32)

    def _resized(self, height: int, width: int) -> Size:
        if self.require_shape and (height, width) != self.shape:
            raise ValueError(
                f"it is not {self.shape[1]} x {self.shape[0]} pixels, and the model's do_resize is off"
            )
        if self.resize is None or not (isinstance(self.resize, int) or self.proportions):
            return self.resize or (height, width)
        short = min(height, width)
        if max(height, width) > MAX_ASPECT * short:
            raise ValueError(f"one side is over {MAX_ASPECT} times as long as the other")
        if isinstance(self.resize, int):
            return self.resize * height // short, self.resize * width // short
        ratio = (min if self.proportions == "cover" else max)(height / self.resize[0], width / self.resize[1])
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _margin(self, excess: int) -> int:
        """Where a centred crop starts, along a side that is `excess` pixels too long."""
        if not self.round_margins:
            return excess // 2
        # A negative excess is padding, whose odd pixel torchvision puts at the right or the bottom.
        return round(excess / 2) if excess > 0 else -(-excess // 2)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")


def pair(size: Any) -> Size:
    """(height, width) from a configuration's one number or two."""
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width
