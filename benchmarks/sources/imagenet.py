"""ImageNet-C (arXiv 1903.12261) and ImageNet-R (arXiv 2006.16241), from three sources."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from _dp_io import extras
from tta_jax._images import class_folders
from tta_jax._images.image_set import open_images
from tta_jax.models._preprocessing import Preprocessing

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
CLEAN, RENDITIONS = "clean", "imagenet_r"
SEVERITY = 5  # that of the papers
_CROP = Preprocessing(
    shape=(224, 224), channels=3, resize=256, resample=Image.Resampling.BILINEAR, rescale=1, mean=0, std=1
)


class Labelled(NamedTuple):
    size: int
    read: Callable[[int], tuple[Image.Image, int]]  # an image and its class among the 1,000


def official(root: Path, shift: str, severity: int = SEVERITY) -> Labelled:
    """`root/<corruption>/<severity>/<wnid>/` for ImageNet-C; `root/<wnid>/` for ImageNet-R or photos."""
    folder = root / shift / str(severity) if shift in CORRUPTIONS else root
    images = open_images(folder)
    paths = [folder / file.name for file in images.files]
    names, wnids = images.class_names(), class_folders.imagenet_wnids()
    labels = class_folders.truth(names, wnids, multi_label=False).argmax(axis=1).tolist()
    return Labelled(len(paths), lambda i: (Image.open(paths[i]), labels[i]))


def tensorflow_datasets(data_dir: Path, shift: str, severity: int = SEVERITY) -> Labelled:
    """A set prepared in the array_record format, which needs no TensorFlow to read."""
    tfds = extras.load("tensorflow_datasets", extra="tfds", needed_for="this source")
    names = {RENDITIONS: ("imagenet_r", "test"), CLEAN: ("imagenet2012", "validation")}
    name, split = names.get(shift, (f"imagenet2012_corrupted/{shift}_{severity}", "validation"))
    if not (versions := sorted((data_dir / name).glob("*.*.*"))):
        raise FileNotFoundError(f"{data_dir} has no prepared {name}")
    builder = tfds.builder_from_directory(versions[-1])
    rows = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    return Labelled(
        len(rows), lambda i: (Image.open(io.BytesIO((row := rows[i])["image"])), int(row["label"]))
    )


def generated(root: Path, shift: str, severity: int = SEVERITY) -> Labelled:
    """Any folder of wnid folders, corrupted as ImageNet-C's files were. It only approximates them."""
    photos = official(root, CLEAN)
    if shift not in CORRUPTIONS:
        return photos
    imagecorruptions = extras.load("imagecorruptions", extra="bench", needed_for="generating corruptions")

    def read(index: int) -> tuple[Image.Image, int]:
        image, label = photos.read(index)
        pixels = np.asarray(image.convert("RGB") if image.size == _CROP.shape else _CROP(image), np.uint8)
        np.random.seed(index)  # the library draws from the global generator, but for these two
        seed = {"seed": index} if shift in ("impulse_noise", "glass_blur") else {}
        corrupted = imagecorruptions.corrupt(pixels, severity, shift, **seed)
        Image.fromarray(corrupted).save(jpeg := io.BytesIO(), "JPEG", quality=85)
        return Image.open(jpeg), label

    return Labelled(photos.size, read)


def restricted(data: Labelled, classes: Sequence[int]) -> Labelled:
    """The images of `classes`, labelled by their place in it."""
    rows = [i for i in range(data.size) if data.read(i)[1] in classes]

    def read(index: int) -> tuple[Image.Image, int]:
        image, label = data.read(rows[index])
        return image, classes.index(label)

    return Labelled(len(rows), read)


SOURCES = {"official": official, "tfds": tensorflow_datasets, "generated": generated}
