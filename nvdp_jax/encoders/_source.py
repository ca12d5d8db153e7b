"""Where an encoder's files are: a folder or a Hub id, and the subfolder that sentence-transformers names."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from _dp_io import checkpoints, files, formats, hub
from _dp_io.checkpoints import CONFIG

MODULES = "modules.json"  # lists the parts of a sentence-transformers model
_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


class Source(NamedTuple):
    id_or_dir: str | Path
    subfolder: Path = Path()

    def locate(self, names: Sequence[str]) -> Path:
        """The transformer's folder. For a Hub id, downloads those of `names` that it has."""
        patterns = [(self.subfolder / name).as_posix() for name in names]
        return hub.locate(self.id_or_dir, patterns) / self.subfolder

    def config(self) -> dict[str, Any]:
        return files.read_json(self.locate([CONFIG]) / CONFIG)

    def only_onnx(self) -> Path | None:
        """The ONNX file, if there are no other weights. Downloads the first format that there is."""
        for names in checkpoints.WEIGHT_FILES, checkpoints.PYTORCH_FILES:
            if checkpoints.has_weights(self.locate(names), names[0]):
                return None
        paths = (self.locate([name, f"{name}?data"]) / name for name in _ONNX_FILES)
        return next((path for path in paths if path.exists()), None)

    def weights(self) -> Path:
        """The folder, with its safetensors or else with PyTorch's files."""
        folder = self.locate(checkpoints.WEIGHT_FILES)
        return folder if checkpoints.has_weights(folder) else self.locate(checkpoints.PYTORCH_FILES)


def find(id_or_dir: str | Path) -> Source:
    """The checkpoint itself, unless it is of sentence-transformers and keeps its transformer further down."""
    config = hub.locate(id_or_dir, [CONFIG]) / CONFIG
    if config.is_file() and "model_type" in files.read_json(config):
        return Source(id_or_dir)
    if not (path := hub.locate(id_or_dir, [MODULES]) / MODULES).is_file():
        return Source(id_or_dir)
    with formats.parsing(path):
        modules = json.loads(path.read_bytes())
        inner = [Path(module["path"]) for module in modules if str(module["type"]).endswith("Transformer")]
    if not inner:
        raise ValueError(f"encoder '{id_or_dir}' lists no transformer in its {MODULES}, so it has no states")
    if inner[0].anchor or ".." in inner[0].parts:
        raise ValueError(f"{path} names the folder {inner[0]}, which is outside its own")
    return Source(id_or_dir, inner[0])
