"""Remakes tests/tta_jax/models/exported: tiny checkpoints that need PyTorch, with their exports and logits.

The exports let the tests load them without PyTorch. Run it with the `oracles` extra installed, and again
whenever the format of the cache changes.
"""

import shutil
from unittest import mock

import torch
import transformers
from make_classifier_golden import GOLDEN, LABELS, scramble
from PIL import Image
from safetensors.numpy import save_file

import tta_jax
from _dp_nn.graphs import export_cache

EXPORTED = GOLDEN.parent / "models" / "exported"
CONFIGS = {
    "resnet": transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic", id2label=LABELS
    ),
    # transformers renames its tensors as it loads them, and splits each `weights_in` in two.
    "dinov2": transformers.Dinov2Config(
        image_size=16,
        patch_size=8,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_swiglu_ffn=True,
        id2label=LABELS,
    ),
}


def main():
    shutil.rmtree(EXPORTED, ignore_errors=True)
    images = [Image.open(GOLDEN / name) for name in ("tall.png", "wide.png")]
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 18}, crop_size=16)
    logits = {}
    for name, config in CONFIGS.items():
        model = scramble(transformers.AutoModelForImageClassification.from_config(config))
        for key, statistic in model.named_buffers():
            if "running" in key:
                statistic += torch.rand_like(statistic)
        model.save_pretrained(EXPORTED / name)
        processor.save_pretrained(EXPORTED / name)
        logits[name] = model(**processor(images, return_tensors="pt")).logits.detach().numpy()
        with mock.patch.object(export_cache, "folder", return_value=EXPORTED / "cache"):
            tta_jax.load_classifier(EXPORTED / name)
    save_file(logits, EXPORTED / "logits.safetensors")


if __name__ == "__main__":
    main()
