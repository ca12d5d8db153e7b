"""The PyTorch contestants: plain Tent, Opacus, and transformers' text encoders. All run eagerly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import opacus
import torch
import transformers
from torch.nn import functional

from races import inputs
from races.timing import Runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _finished(step: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run


def _array(tensor: Any) -> np.ndarray:
    return np.array(tensor.detach().cpu())


def _private(optimizer: Any, batch: float, kind: Any = opacus.optimizers.DPOptimizer) -> Any:
    return kind(
        optimizer,
        noise_multiplier=inputs.NOISE_MULTIPLIER,
        max_grad_norm=inputs.CLIP_NORM,
        expected_batch_size=batch,
    )


def products(precision: str) -> Runner:
    rows, inner, columns = inputs.PRODUCT
    a, b = (
        torch.randn(shape, dtype=getattr(torch, precision), device=DEVICE)
        for shape in ((rows, inner), (inner, columns))
    )
    return Runner(_finished(lambda: a @ b), flops=2 * rows * inner * columns)


def write_convnext(folder: str) -> Runner:
    """A ConvNeXt-T with random weights, which is as fast as a trained one."""
    model = transformers.ConvNextForImageClassification(
        transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)
    )
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 224}).save_pretrained(folder)
    return Runner(lambda: None)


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
    network.to(DEVICE, memory_format=torch.channels_last).requires_grad_(False).train()
    norms = [p for m in network.modules() if isinstance(m, torch.nn.LayerNorm) for p in m.parameters()]
    for parameter in norms:
        parameter.requires_grad_(True)
    for module in network.modules():  # or autocast would convert the frozen matrices at every call
        if isinstance(module, torch.nn.Linear):
            module.to(getattr(torch, precision))
    before, optimizer = list(map(_array, norms)), torch.optim.SGD(norms, inputs.LEARNING_RATE)
    images = torch.from_numpy(inputs.images(batch)).permute(0, 3, 1, 2).to(DEVICE)
    parts = images.split(microbatch if DEVICE == "cpu" else batch)
    if private:  # Opacus multiplies its divisor by the number of backward passes
        network, optimizer = opacus.GradSampleModule(network), _private(optimizer, batch / len(parts))

    def step() -> None:
        optimizer.zero_grad()
        for part in parts:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
                logits = network(part).logits.float()
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
            (entropy.mean() if private else entropy.sum() / batch).backward()
        optimizer.step()

    return Runner(_finished(step), lambda: inputs.update(zip(before, map(_array, norms), strict=True)))


class _Trained(torch.nn.Module):
    """The models of `speed_training`, from the layers that Opacus has rules for."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleDict()
        self.tensors = {}
        for name, value in weights.items():
            stem, _, kind = name.partition("_")
            if kind == "b":
                continue
            kinds: Any = {"": torch.nn.Embedding, "w": torch.nn.Linear, "scale": torch.nn.LayerNorm}
            layer = self.layers[stem] = kinds[kind](*value.shape)
            layer.weight.data = torch.tensor(value.T.copy() if kind == "w" else value)
            self.tensors[name] = layer.weight
            if kind:
                layer.bias.data, self.tensors[f"{stem}_b"] = torch.tensor(weights[f"{stem}_b"]), layer.bias

    def forward(self, x: Any) -> Any:
        layers = self.layers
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
        optimizer = _private(optimizer, len(x), opacus.optimizers.DPOptimizerFastGradientClipping)
        loss = opacus.utils.fast_gradient_clipping_utils.DPLossFastGradientClipping(network, optimizer, loss)
    else:
        network, optimizer = opacus.GradSampleModule(plain), _private(optimizer, len(x))

    def step() -> None:
        optimizer.zero_grad()
        loss(network(x), y).backward()
        optimizer.step()

    def result() -> np.ndarray:
        after = {name: _array(t.T if name.endswith("_w") else t) for name, t in plain.tensors.items()}
        return inputs.update((weights[name], after[name]) for name in weights)

    return Runner(_finished(step), result)


def encode(encoder: str, glue: str, rows: int, batch: int) -> Runner:
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    network = transformers.AutoModel.from_pretrained(encoder, add_pooling_layer=False).to(DEVICE)
    del network.encoder.layer[-1]  # a frozen release does not read it either
    texts, means = inputs.sentences(glue, rows), np.zeros((rows, network.config.hidden_size), np.float32)

    @torch.inference_mode()
    def step() -> None:
        ids = tokenizer(texts, truncation=True)["input_ids"]
        for part in np.array_split(np.argsort(list(map(len, ids))), -(-rows // batch)):
            padded = tokenizer.pad({"input_ids": [ids[row] for row in part]}, return_tensors="pt").to(DEVICE)
            mask = padded["attention_mask"][..., None]
            means[part] = _array((network(**padded).last_hidden_state * mask).sum(1) / mask.sum(1))

    return Runner(step, lambda: means[:64])
