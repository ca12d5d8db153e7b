"""The two ends of the README's ViT figure; `dp-tta adapt` and `dp-tta predict` run in between."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from _dp_io import cli, files, messages
from tta_jax._commands import metrics
from tta_jax._images import class_folders
from tta_jax._images.image_set import open_images

app = cli.new_app(__doc__)


@app.command()
def corrupt(photos: Path, out: Path) -> None:
    """Copy a folder with ImageNet-C's severity-5 Gaussian noise: deviation 0.38, then JPEG at quality 85."""
    rng = np.random.default_rng(0)
    with files.staged(out) as draft:
        for file in messages.progress(open_images(photos).files, "Corrupting"):
            pixels = np.asarray(Image.open(photos / file.name).convert("RGB")) / 255
            noisy = np.clip(pixels + rng.normal(scale=0.38, size=pixels.shape), 0, 1)
            target = draft / file.name
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((noisy * 255).astype(np.uint8)).save(target, "JPEG", quality=85)


@app.command()
def score(online: Path, unadapted: Path) -> None:
    """Compare two prediction files, for images in wnid folders, over the second half of the stream."""
    adapted, source = _correct(online), _correct(unadapted)
    half = list(adapted)[len(adapted) // 2 :]
    after, before = (np.array([run[path] for path in half]) for run in (adapted, source))
    low, high = metrics.gain(after, before).interval
    print(f"{len(half)} images: {before.mean():.1%} unadapted, {after.mean():.1%} online")
    print(f"95% interval of the gain: {100 * low:.1f} to {100 * high:.1f} points")


def _correct(predictions: Path) -> dict[str, bool]:
    index = {wnid: str(i) for i, wnid in enumerate(class_folders.imagenet_wnids())}
    with predictions.open(encoding="utf-8", newline="") as file:
        return {
            row["path"]: row["class_index"] == index[row["path"].split("/")[0]]
            for row in csv.DictReader(file)
        }


if __name__ == "__main__":
    cli.run(app)
