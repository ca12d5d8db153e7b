"""Any classifier of transformers or timm, as the graph that PyTorch exports from it."""

import dataclasses
from pathlib import Path
from typing import Self

from _dp_nn.graphs import export, export_cache, markers
from tta_jax.models import _configs, _image_processors, _timm
from tta_jax.models._architecture import Config
from tta_jax.models._classifier import Tensors
from tta_jax.models._preprocessing import Preprocessing
from tta_jax.models._pytorch import worker
from tta_jax.models._pytorch.network import ExportedNetwork

# An adapted checkpoint may declare another type than its source, and still shares its export.
_TYPE_SETTINGS = ("dtype", "torch_dtype")


@dataclasses.dataclass(frozen=True)
class ExportPlan:
    """What a checkpoint's configuration says about a model that has to be exported."""

    config: Config
    preprocessing: Preprocessing
    labels: tuple[str, ...]

    @classmethod
    def read(cls, config: Config, folder: Path) -> Self:
        """From `config`, the `config.json` in `folder`. It needs neither the weights nor PyTorch."""
        if config.get("quantization_config"):
            raise ValueError("it has a quantization_config, but quantised weights are not supported")
        if _timm.wrote(config):
            return cls(config, _timm.preprocessing(config), _configs.timm_labels(config))
        if {"AutoConfig", "AutoModelForImageClassification"} & set(config.get("auto_map") or ()):
            raise ValueError(f"its model is code of its own, which is never run: {config['auto_map']}")
        classes = config.get("architectures") or ()
        if classes and not any("ImageClassification" in name for name in classes):
            raise ValueError(f"it is a {classes[0]}, which has no head for image classification")
        usual_class = _image_processors.usual_class(config["model_type"])
        preprocessing = _image_processors.read(folder, config, usual_class=usual_class)
        return cls(config, preprocessing, _configs.transformers_labels(config))

    def network(self, tensors: Tensors) -> ExportedNetwork:
        """Removes from `tensors` those that become parameters, so that no copy of them stays in memory."""
        shape, channels = self.preprocessing.shape, self.preprocessing.channels
        request = {
            "config": {key: value for key, value in self.config.items() if key not in _TYPE_SETTINGS},
            **markers.describe(tensors),
            "input_shape": (channels, *shape),
        }
        content = export_cache.cached(request, lambda: worker.run(request))
        model = export.require("onnx").load_model_from_string(content)
        network = ExportedNetwork(model, tensors, (*shape, channels), channels_first=True)
        if network.outputs != len(self.labels):
            raise ValueError(f"it gives {network.outputs} logits, but has {len(self.labels)} labels")
        for name in network.params:
            tensors.pop(name, None)
        return network
