"""Remakes tests/tta_jax/golden: tiny random checkpoints, and their logits according to their own libraries.

Run it with the `oracles` extra installed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import save_file

GOLDEN = Path(__file__).parents[1] / "tta_jax" / "golden"
LABELS = {0: "cat", 1: "dog, hound", 2: "=fox"}
COLOURS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}


def photos():
    rng = np.random.default_rng(0)
    for name, size in {"tall.png": (41, 57), "wide.png": (63, 30)}.items():
        coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize(size, Image.Resampling.NEAREST).save(GOLDEN / name)
        yield Image.open(GOLDEN / name)


def scramble(model):
    """Default initial values hide mistakes: zero biases, unit scales, a negligible layer scale."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn_like(parameter) + (parameter.data == 1)
    return model.eval()


def hugging_face(name, model, processor, images):
    scramble(model).save_pretrained(GOLDEN / name)
    processor.save_pretrained(GOLDEN / name)
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    return pixels, model(pixels).logits


def from_timm(name, architecture, arguments, preprocessing, images):
    model = scramble(timm.create_model(architecture, num_classes=3, **arguments))
    model.pretrained_cfg |= {"input_size": (3, 32, 32), **COLOURS, **preprocessing}
    config = {"label_names": list(LABELS.values())}
    timm.models.save_for_hf(model, GOLDEN / name, config, arguments, safe_serialization=True)
    model = timm.create_model(f"local-dir:{GOLDEN / name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in images])
    return pixels, model(pixels)


def main():
    shutil.rmtree(GOLDEN, ignore_errors=True)
    GOLDEN.mkdir()
    images = list(photos())
    colours = {f"image_{key}": value for key, value in COLOURS.items()}
    vit = transformers.ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=12,
        id2label=LABELS,
    )
    convnext = transformers.ConvNextConfig(
        image_size=32, num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], id2label=LABELS
    )
    results = {
        "hf_vit": hugging_face(
            "hf_vit",
            transformers.ViTForImageClassification(vit),
            transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, **colours),
            images,
        ),
        "hf_convnext": hugging_face(
            "hf_convnext",
            transformers.ConvNextForImageClassification(convnext),
            transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875, **colours),
            images,
        ),
        "timm_vit": from_timm(
            "timm_vit",
            "vit_base_patch16_224",
            {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2},
            {"crop_pct": 0.9, "interpolation": "bicubic"},
            images,
        ),
        "timm_convnext": from_timm(
            "timm_convnext",
            "convnext_tiny",
            {"depths": [1, 1, 1, 1], "dims": [4, 4, 6, 8]},
            {"crop_pct": 0.95, "interpolation": "bilinear"},
            images,
        ),
    }
    expected = {}
    for name, (pixels, logits) in results.items():
        expected[f"{name}.pixels"] = pixels.permute(0, 2, 3, 1).contiguous().numpy()
        expected[f"{name}.logits"] = logits.detach().numpy()
    versions = {library.__name__: library.__version__ for library in (timm, torch, transformers)}
    save_file(expected, GOLDEN / "expected.safetensors", {"versions": json.dumps(versions)})


if __name__ == "__main__":
    main()
