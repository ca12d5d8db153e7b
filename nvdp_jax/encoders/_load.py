"""From the name of a checkpoint to an `Encoder`."""

from pathlib import Path

from _dp_io import checkpoints, checks, files, hub
from nvdp_jax.encoders._checkpoint import CONFIG
from nvdp_jax.encoders._encoder import Encoder, Reader
from nvdp_jax.encoders._speech import clip_reader
from nvdp_jax.encoders._speech.wav2vec2 import Wav2Vec2
from nvdp_jax.encoders._speech.wav2vec2_checkpoint import WAV2VEC2
from nvdp_jax.encoders._text import tokenizer_files, tokenizing
from nvdp_jax.encoders._text.bert import Bert
from nvdp_jax.encoders._text.bert_checkpoint import BERT, ROBERTA

_LAYOUTS = (BERT, ROBERTA, WAV2VEC2)


def load(
    id_or_dir: str | Path,
    *,
    max_tokens: int | None = None,
    default_at_most: int | None = None,
    trained: bool = False,
) -> Encoder:
    """The encoder in a folder or on the Hugging Face Hub.

    Args:
        id_or_dir: The checkpoint.
        max_tokens: Where rows are cut, in tokens or frames, unless the network's own limit is lower. By
            default it is the length that the checkpoint's tokenizer states.
        default_at_most: A ceiling for that default.
        trained: Whether this is the copy in a model's folder, which must tokenise as it did in training.
    """
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens)
    stored = files.read_json(hub.locate(id_or_dir, [CONFIG]) / CONFIG)
    kind = stored.get("model_type")
    if (layout := next((layout for layout in _LAYOUTS if layout.model_type == kind), None)) is None:
        supported = ", ".join(repr(layout.model_type) for layout in _LAYOUTS)
        raise ValueError(f"encoder '{id_or_dir}' has model type {kind!r}; only {supported} are supported")
    network = layout.read_network(stored, name=str(id_or_dir))
    # The weights come last, so that a refusal does not wait for their download.
    reader: Reader
    if isinstance(network, Wav2Vec2):
        reader = clip_reader.ClipReader(
            hub.locate(id_or_dir, clip_reader.FILES),
            network,
            max_tokens=max_tokens or default_at_most,
        )
    else:
        assert isinstance(network, Bert)
        folder = hub.locate(id_or_dir, tokenizer_files.FILES)
        source = (
            tokenizer_files.read_saved(folder) if trained else tokenizer_files.read_checkpoint(folder, stored)
        )
        default = min(filter(None, (source.usual_length, default_at_most)), default=None)
        reader = tokenizing.Tokenizer(source, network, max_tokens=max_tokens or default)
    params = layout.read_params(hub.locate(id_or_dir, checkpoints.WEIGHT_FILES), network)
    audio = isinstance(network, Wav2Vec2)
    return Encoder(audio=audio, network=network, params=params, reader=reader, layout=layout)
