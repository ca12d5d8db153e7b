"""What the NVDP benchmarks share: results kept for resuming, and one pass of a frozen encoder."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import nvdp_jax
from _dp_io import checkpoints, files
from nvdp_jax import _cli_output
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import EncodedBatch, Encoder, Item

from harness import result_cache
from harness.tables import Summary

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
RUNS = Path("runs/nvdp")
DRAWS = 20

EncoderName = Annotated[str, typer.Option("--encoder", help="A checkpoint's folder or Hugging Face id.")]
Out = Annotated[Path, typer.Option("--out", help="For encoded rows, finished runs and plots.")]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RememberingEncoder(Encoder):
    """Keeps its states on disk in float16, until fine-tuning replaces its parameters."""

    folder: Path
    pretrained: Any = dataclasses.field(repr=False)

    def encode(self, items: Sequence[Item | None], layers: Sequence[int]) -> Iterator[EncodedBatch]:
        if self.params is not self.pretrained:
            yield from super().encode(items, layers)
            return
        key = [item and (item.key, item.length) for item in items], tuple(layers)
        if not (path := self.folder / f"{result_cache.digest(key)}.safetensors").exists():
            tensors = {
                f"{index}/{name}": np.asarray(value, np.float16 if name == "states" else None)
                for index, batch in enumerate(super().encode(items, layers))
                for name, value in batch._asdict().items()
            }
            with files.staged(path) as draft:
                checkpoints.write_tensors(draft, tensors)
        stored, _ = checkpoints.read_tensors(path)
        for index in range(len(stored) // len(EncodedBatch._fields)):
            rows, states, mask, second = (stored[f"{index}/{name}"] for name in EncodedBatch._fields)
            yield EncodedBatch(rows.tolist(), states.astype(np.float32), mask, second)


def encoder(name: str, out: Path, *, max_tokens: int | None = None) -> Encoder:
    loaded = _load.load(name, max_tokens=max_tokens)
    return RememberingEncoder(
        **vars(loaded), folder=out / "states" / result_cache.digest(name), pretrained=loaded.params
    )


def evaluation(model: nvdp_jax.Model, rows: Any, draws: int = DRAWS, **options: Any) -> dict[str, Any]:
    found = _cli_output.evaluation_json(model.evaluate(rows, draws=draws, **options))
    return found | {"non_finite_steps": getattr(model._sender, "non_finite_steps", 0)}


def percent(result: dict[str, Any], metric: str | None = None) -> Summary:
    """A metric of an `evaluation`, times 100. A model without noise has no spread."""
    metric = metric or result["metric"]
    spread = result["metrics_std"].get(metric, 0)
    return Summary(100 * result["metrics"][metric], 100 * spread if spread > 1e-9 else None)


def published_variants(mean_norm: float, alpha_max: float) -> dict[str, dict[str, Any]]:
    """The options of `train` for each row of the papers' tables."""
    return {
        "non-private": {"mechanism": "paper", "no_privacy": True},
        "unclipped": {"mechanism": "paper", "no_clipping": True},
        "clipped": {"mechanism": "paper", "mean_norm": mean_norm, "alpha_max": alpha_max},
        "vib": {"mechanism": "vib"},
    }
