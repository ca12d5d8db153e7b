"""From the name of a checkpoint to an `Encoder`."""

from pathlib import Path

from _dp_io import checkpoints, files
from accounting import _checks
from nvdp_jax.encoders import _clips, _tokenizer
from nvdp_jax.encoders._bert import Bert
from nvdp_jax.encoders._bert_checkpoint import BERT, ROBERTA
from nvdp_jax.encoders._checkpoint import CONFIG
from nvdp_jax.encoders._encoder import Encoder, Reader
from nvdp_jax.encoders._wav2vec2 import Wav2Vec2
from nvdp_jax.encoders._wav2vec2_checkpoint import WAV2VEC2

_LAYOUTS = (BERT, ROBERTA, WAV2VEC2)


def load(id_or_dir: str | Path, *, max_tokens: int | None = None) -> Encoder:
    """The encoder in a folder or on the Hugging Face Hub.

    Rows are cut to `max_tokens` tokens or frames, or to the encoder's own limit if that is lower.
    """
    if max_tokens is not None:
        max_tokens = _checks.integer("max_tokens", max_tokens)
    stored = files.read_json(checkpoints.locate(id_or_dir, [CONFIG]) / CONFIG)
    kind = stored.get("model_type")
    if (layout := next((layout for layout in _LAYOUTS if layout.model_type == kind), None)) is None:
        supported = ", ".join(repr(layout.model_type) for layout in _LAYOUTS)
        raise ValueError(f"encoder '{id_or_dir}' has model type {kind!r}; only {supported} are supported")
    network = layout.read_network(stored, name=str(id_or_dir))
    # The weights come last, so that a refusal does not wait for their download.
    reader: Reader
    if isinstance(network, Wav2Vec2):
        reader = _clips.ClipReader(
            checkpoints.locate(id_or_dir, _clips.FILES), network, max_tokens=max_tokens
        )
    else:
        assert isinstance(network, Bert)
        folder = checkpoints.locate(id_or_dir, _tokenizer.FILES)
        reader = _tokenizer.Tokenizer(folder, network, max_tokens=max_tokens)
    params = layout.read_params(checkpoints.locate(id_or_dir, [checkpoints.WEIGHTS]), network)
    audio = isinstance(network, Wav2Vec2)
    return Encoder(audio=audio, network=network, params=params, reader=reader, layout=layout)
