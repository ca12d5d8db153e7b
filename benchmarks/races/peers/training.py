"""Private training in Opacus."""

from typing import Any

import numpy as np
import opacus
import torch
from torch.nn import functional

from races import inputs
from races.peers.shared import DEVICE, array, finished, private_optimizer
from races.timing import Runner

_TRANSPOSED = ("w", "kernel")  # PyTorch has the axes of these in reverse


def _image_layer(kind: str, stem: str, value: np.ndarray) -> Any:
    """A layer of the ResNeXt, or None."""
    if kind == "gain":
        return torch.nn.GroupNorm(inputs.GROUPS, len(value))
    if kind != "kernel":
        return None
    size, _, reads, outputs = value.shape
    groups = inputs.GROUPS if stem.startswith("grouped") else 1
    return torch.nn.Conv2d(reads * groups, outputs, size, padding=size // 2, groups=groups, bias=False)


class _Trained(torch.nn.Module):
    """The models of `training_losses.py`, from the layers that Opacus has rules for."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleDict()
        self.tensors = {}
        for name, value in weights.items():
            stem, _, kind = name.partition("_")
            if kind == "b":
                continue
            kinds: Any = {"": torch.nn.Embedding, "w": torch.nn.Linear, "scale": torch.nn.LayerNorm}
            layer = self.layers[stem] = _image_layer(kind, stem, value) or kinds[kind](*value.shape)
            layer.weight.data = torch.tensor(value.T.copy() if kind in _TRANSPOSED else value)
            self.tensors[name] = layer.weight
            if f"{stem}_b" in weights:
                layer.bias.data, self.tensors[f"{stem}_b"] = torch.tensor(weights[f"{stem}_b"]), layer.bias

    def forward(self, x: Any) -> Any:
        layers = self.layers
        if "entry0" in layers:
            return self._resnext(x.permute(0, 3, 2, 1))  # its kernels, too, have width before height
        if "words" not in layers:
            *hidden, last = layers.values()
            for layer in hidden:
                x = layer(x).relu()
            return last(x)
        x = layers["words"](x) + layers["places"](
            torch.arange(inputs.TOKENS, device=DEVICE).repeat(len(x), 1)
        )
        for i in range(inputs.BLOCKS):
            qkv = layers[f"qkv{i}"](layers[f"first{i}"](x)).unflatten(-1, (3, inputs.HEADS, -1))
            attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            x = x + layers[f"out{i}"](attended.transpose(1, 2).flatten(2))
            x = x + layers[f"down{i}"](layers[f"up{i}"](layers[f"second{i}"](x)).relu())
        return layers["head"](x.mean(1))

    def _resnext(self, x: Any) -> Any:
        def normed(name: str, x: Any) -> Any:
            return self.layers[f"{name}norm"](self.layers[name](x))

        for i in range(len(inputs.RESNEXT_WIDTHS)):
            x = normed(f"entry{i}", functional.avg_pool2d(x, 2) if i else x).relu()
            branch = normed(f"grouped{i}", normed(f"in{i}", x).relu()).relu()
            x = (x + normed(f"out{i}", branch)).relu()
        return self.layers["head"](x.mean((2, 3)))


def training(model: str, ghost: bool) -> Runner:
    weights = inputs.training_weights(model)
    plain = _Trained(weights).to(DEVICE)
    x, y = (torch.from_numpy(part).to(DEVICE) for part in inputs.training_batch(model))
    optimizer: Any = torch.optim.SGD(plain.parameters(), inputs.LEARNING_RATE)
    loss: Any = torch.nn.CrossEntropyLoss()
    if ghost:
        network = opacus.grad_sample.GradSampleModuleFastGradientClipping(
            plain, max_grad_norm=inputs.CLIP_NORM
        )
        optimizer = private_optimizer(optimizer, len(x), "DPOptimizerFastGradientClipping")
        loss = opacus.utils.fast_gradient_clipping_utils.DPLossFastGradientClipping(network, optimizer, loss)
    else:
        network, optimizer = opacus.GradSampleModule(plain), private_optimizer(optimizer, len(x))

    def step() -> None:
        optimizer.zero_grad()
        loss(network(x), y).backward()
        optimizer.step()

    def result() -> np.ndarray:
        after = {
            name: array(t).T if name.endswith(_TRANSPOSED) else array(t) for name, t in plain.tensors.items()
        }
        return inputs.update((weights[name], after[name]) for name in weights)

    return Runner(finished(step), result)
