"""Tent in plain PyTorch and in Opacus, and the models with random weights that transformers builds for it."""

import importlib
from typing import Any

import torch
import transformers
from torch.nn import functional
from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer

from races import inputs
from races.peers.shared import DEVICE, array, finished, private_optimizer
from races.timing import Runner


def write_model(name: str, folder: str) -> Runner:
    """A classifier with random weights, which is as fast as a trained one."""
    torch.manual_seed(0)
    config: Any = {
        "ConvNeXt-T": transformers.ConvNextConfig(layer_scale_init_value=0.1),
        "ResNet-50": transformers.ResNetConfig(),
        "MobileNetV2": transformers.MobileNetV2Config(tf_padding=False, classifier_dropout_prob=0.0),
    }[name]
    config.num_labels = 1000
    model = transformers.AutoModelForImageClassification.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # As in a trained network, the statistics are those of the images, and most units stay linear.
            module.momentum = 1.0
            module.bias += 1
    model.train()(torch.from_numpy(inputs.images(4)).permute(0, 3, 1, 2))
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 224}).save_pretrained(folder)
    return Runner(lambda: None)


class _FrozenBatchNorm(torch.nn.Module):
    """Batch normalisation by stored statistics, as ours is. Opacus refuses PyTorch's own class."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.epsilon = norm.weight, norm.bias, norm.eps
        self.statistics = norm.running_mean.to(DEVICE), norm.running_var.to(DEVICE)

    def forward(self, x: Any) -> Any:
        return functional.batch_norm(x, *self.statistics, self.weight, self.bias, eps=self.epsilon)

    def per_example_gradients(self, inputs: list[Any], cotangent: Any) -> dict[Any, Any]:
        standardised = functional.batch_norm(inputs[0], *self.statistics, eps=self.epsilon)
        return {self.weight: (standardised * cotangent).sum((2, 3)), self.bias: cotangent.sum((2, 3))}


class _Norm(torch.nn.Module):
    """A plain LayerNorm in place of ConvNeXt's subclass, for which Opacus has no fast rule."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.channels_first = norm.data_format == "channels_first"
        self.plain = torch.nn.LayerNorm(norm.normalized_shape, norm.eps)
        self.plain.load_state_dict(norm.state_dict())

    def forward(self, x: Any) -> Any:
        return self.plain(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if self.channels_first else self.plain(x)


def tent(model: str, batch: int, precision: str, private: bool, microbatch: int) -> Runner:
    network: Any = transformers.AutoModelForImageClassification.from_pretrained(model)
    for name, module in list(network.named_modules()):
        if hasattr(module, "data_format"):
            network.set_submodule(name, _Norm(module))
        elif isinstance(module, torch.nn.BatchNorm2d):
            network.set_submodule(name, _FrozenBatchNorm(module))
    network.to(DEVICE, memory_format=torch.channels_last).requires_grad_(False).train()
    kinds = torch.nn.LayerNorm, _FrozenBatchNorm
    norms = [p for m in network.modules() if isinstance(m, kinds) for p in m.parameters()]
    for parameter in norms:
        parameter.requires_grad_(True)
    for module in network.modules():  # or autocast would convert the frozen matrices at every call
        if isinstance(module, torch.nn.Linear):
            module.to(getattr(torch, precision))
    before, optimizer = list(map(array, norms)), torch.optim.SGD(norms, inputs.LEARNING_RATE)
    images = torch.from_numpy(inputs.images(batch)).permute(0, 3, 1, 2).to(DEVICE)
    parts = images.split(microbatch if DEVICE == "cpu" else batch)
    if private:  # Opacus multiplies its divisor by the number of backward passes
        opacus = importlib.import_module("opacus")
        opacus.grad_sample.register_grad_sampler(_FrozenBatchNorm)(_FrozenBatchNorm.per_example_gradients)
        for module in network.modules():
            if isinstance(module, ResNetBottleNeckLayer):  # it adds in place, which Opacus's hooks forbid
                module.layer.register_forward_hook(lambda _module, _inputs, output: output.clone())
        network, optimizer = (
            opacus.GradSampleModule(network),
            private_optimizer(optimizer, batch / len(parts)),
        )

    def step() -> None:
        optimizer.zero_grad()
        for part in parts:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
                logits = network(part).logits.float()
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
            (entropy.mean() if private else entropy.sum() / batch).backward()
        optimizer.step()

    return Runner(finished(step), lambda: inputs.update(zip(before, map(array, norms), strict=True)))
