"""Copies a folder of photos with ImageNet-C's severity-5 Gaussian noise, for the README's first case."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from _dp_io import files, terminal
from tta_jax import _images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    with files.staged(arguments.out) as draft:
        for path in terminal.progress(_images.find(arguments.photos), "Corrupting"):
            pixels = np.asarray(Image.open(path).convert("RGB")) / 255
            noisy = np.clip(pixels + rng.normal(scale=0.38, size=pixels.shape), 0, 1)
            target = draft / path.relative_to(arguments.photos)
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((noisy * 255).astype(np.uint8)).save(target, "JPEG", quality=85)


if __name__ == "__main__":
    main()
