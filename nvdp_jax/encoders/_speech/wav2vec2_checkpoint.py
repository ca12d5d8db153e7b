"""How Hugging Face checkpoints store `Wav2Vec2`."""

from _dp_nn.tensor_map import Entries, Entry, conv1d, dense, norm
from nvdp_jax.encoders._architecture import Architecture, block_entries
from nvdp_jax.encoders._speech.clip_reader import ClipReader
from nvdp_jax.encoders._speech.wav2vec2 import Wav2Vec2

_BLOCK = {
    "query": "attention.q_proj",
    "key": "attention.k_proj",
    "value": "attention.v_proj",
    "attention_out": "attention.out_proj",
    "attention_norm": "layer_norm",
    "mlp_in": "feed_forward.intermediate_dense",
    "mlp_out": "feed_forward.output_dense",
    "mlp_norm": "final_layer_norm",
}


def _entries(network: Wav2Vec2) -> Entries:
    positions = "encoder.pos_conv_embed.conv"
    weight_norm = f"{positions}.parametrizations.weight"
    entries = {
        **norm("embedding/feature_norm", "feature_projection.layer_norm"),
        **dense("embedding/projection", "feature_projection.projection"),
        "embedding/positions/length": Entry((f"{weight_norm}.original0",), axes=(2, 1, 0)),
        "embedding/positions/direction": Entry((f"{weight_norm}.original1",), axes=(2, 1, 0)),
        "embedding/positions/bias": Entry((f"{positions}.bias",)),
        **norm("final_norm" if network.pre_norm else "embedding/norm", "encoder.layer_norm"),
        **block_entries("encoder.layers", _BLOCK),
    }
    for index in range(len(network.conv_dim)):
        layer = f"feature_extractor.conv_layers.{index}"
        entries |= conv1d(f"features/conv_{index}", f"{layer}.conv")
        entries |= norm(f"features/norm_{index}", f"{layer}.layer_norm")
    return entries


WAV2VEC2 = Architecture(
    model_type="wav2vec2",
    audio=True,
    network=Wav2Vec2,
    entries=_entries,
    reader=ClipReader,
    required_settings={
        "hidden_act": "gelu",
        "feat_extract_activation": "gelu",
        "add_adapter": False,
        "adapter_attn_dim": None,
    },
    # Otherwise transformers looks for the vector that masks frames in training, which a copy does not have.
    extra_settings={"mask_time_prob": 0.0},
)
