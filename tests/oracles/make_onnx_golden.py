"""Writes tests/tta_jax/golden/onnx: tiny classifiers as real exporters leave them, and their sources' values.

    python make_onnx_golden.py torch    needs torch, timm and onnxscript
    python make_onnx_golden.py keras    needs tensorflow and tf2onnx

Beside each NAME.onnx, NAME.npz holds images [B, H, W, C], the source's logits, and the gradient of the sum of
their squares with respect to the images. `norms` is the number of values in its normalisation layers.
"""

import sys
from pathlib import Path

import numpy as np

OUT = Path(__file__).parents[1] / "tta_jax" / "golden" / "onnx"
IMAGES = np.random.default_rng(0).normal(size=(2, 16, 16, 3)).astype(np.float32)


def from_torch():
    import timm
    import torch
    from torch import nn

    def resnet():
        block, widths = timm.models.resnet.BasicBlock, (4, 6)
        return nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
            block(4, 4),
            *(nn.Conv2d(*widths, 3, groups=2, bias=False), nn.BatchNorm2d(6), nn.Hardswish()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)),
        )

    def vit():
        return timm.models.VisionTransformer(
            16, 8, num_classes=3, embed_dim=8, depth=1, num_heads=2, init_values=1
        )

    def group_norm():
        return nn.Sequential(
            *(nn.Conv2d(3, 6, 3, 2), nn.GroupNorm(2, 6), nn.SiLU()),
            *(nn.Conv2d(6, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )

    cases = {
        "folded_resnet": (resnet, nn.Softmax(1), {}),
        "vit_opset_11": (vit, nn.Identity(), {"dynamo": False, "opset_version": 11}),
        "group_norm": (group_norm, nn.LogSoftmax(1), {"dynamo": False, "opset_version": 13}),
    }
    timm.layers.set_fused_attn(False)
    for name, (build, ending, options) in cases.items():
        torch.manual_seed(0)
        model = build().eval()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.3 * (torch.rand_like(tensor) - 0.5)
        images = torch.tensor(IMAGES, requires_grad=True)
        logits = model(images.permute(0, 3, 1, 2))
        logits.square().sum().backward()
        layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm)
        ]
        norms = sum(2 * layer.weight.numel() for layer in layers)
        example = (torch.zeros(1, 3, 16, 16),)
        torch.onnx.export(
            nn.Sequential(model, ending).eval(), example, OUT / f"{name}.onnx", external_data=False, **options
        )
        save(name, logits.detach(), images.grad, norms)


def from_keras():
    import keras
    import tensorflow as tf
    from keras import layers

    keras.utils.set_random_seed(0)
    source = keras.Sequential(
        [
            *(keras.Input((16, 16, 3)), layers.Rescaling([0.5, 0.4, 0.3], offset=[0.1, 0.2, 0.3])),
            *(layers.Conv2D(4, 3, 2, "same", use_bias=False), layers.BatchNormalization(), layers.ReLU(6)),
            *(
                layers.DepthwiseConv2D(3, use_bias=False),
                layers.BatchNormalization(),
                layers.Activation("silu"),
            ),
            *(layers.GlobalAveragePooling2D(), layers.Dense(6), layers.LayerNormalization(), layers.Dense(3)),
        ]
    )
    for variable in source.weights:
        variable.assign_add(keras.random.uniform(variable.shape, -0.15, 0.15))
    with tf.GradientTape() as tape:
        tape.watch(images := tf.constant(IMAGES))
        total = tf.reduce_sum(tf.square(logits := source(images)))
    model = keras.Sequential([keras.Input((16, 16, 3)), source, layers.Softmax()])
    model(IMAGES)
    model.export(str(OUT / "keras.onnx"), format="onnx")
    save("keras", logits, tape.gradient(total, images), norms=2 * (4 + 4 + 6))


def save(name, logits, gradient, norms):
    import onnx

    model = onnx.load(path := OUT / f"{name}.onnx")
    for part in (*model.graph.node, model.graph):  # stack traces name the exporting machine's folders
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.save(model, path)
    np.savez(OUT / f"{name}.npz", images=IMAGES, logits=logits, gradient=gradient, norms=norms)


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    {"torch": from_torch, "keras": from_keras}[sys.argv[1]]()
