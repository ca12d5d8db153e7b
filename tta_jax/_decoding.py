"""From one file to a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image

from tta_jax.models._classifier import Classifier

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read(path: Path, classifier: Classifier) -> np.ndarray | Exception:
    """The preprocessed pixels, or why there are none. Several threads call it at once."""
    try:
        with Image.open(path) as image:
            return classifier.preprocess(image)
    except Exception as error:  # decoders raise many types, and one bad record must not end a private run
        return error
