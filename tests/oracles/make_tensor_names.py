"""Remakes tests/tta_jax/golden/tensor_names.jsonl: the tensors of well-known PyTorch classifiers.

The normalisation parameters are known here by the class of their module, which a checkpoint does not record.
Run it with the `oracles` extra installed.
"""

import json
from pathlib import Path

import timm
import torch
import torchvision
import transformers

OUT = Path(__file__).parents[1] / "tta_jax" / "golden" / "tensor_names.jsonl"
NORMS = (torch.nn.BatchNorm2d, torch.nn.GroupNorm, torch.nn.LayerNorm)
MODELS = {
    "torchvision resnet18": torchvision.models.resnet18,
    "torchvision mobilenet_v3_small": torchvision.models.mobilenet_v3_small,
    "torchvision efficientnet_b0": torchvision.models.efficientnet_b0,
    "torchvision convnext_tiny": torchvision.models.convnext_tiny,
    "timm resnet18 with PReLU and group norm": lambda: timm.create_model(
        "resnet18", act_layer="prelu", norm_layer="groupnorm"
    ),
    "timm convnext_atto": lambda: timm.create_model("convnext_atto"),
    "transformers ResNet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(depths=[1, 1, 1, 1])
    ),
}


def describe(name, model):
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    norms = [
        f"{layer}.{key}"
        for layer, module in model.named_modules()
        if isinstance(module, NORMS)
        for key, _ in module.named_parameters()
    ]
    return json.dumps({"name": name, "shapes": shapes, "norms": norms}, separators=(",", ":"))


if __name__ == "__main__":
    OUT.write_text("".join(describe(name, build()) + "\n" for name, build in MODELS.items()))
