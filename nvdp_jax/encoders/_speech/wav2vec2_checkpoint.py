"""Where Hugging Face checkpoints keep the parameters of `Wav2Vec2`."""

from collections.abc import Iterator

from nvdp_jax.encoders._checkpoint import Layout, Tensor, blocks, linear, norm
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


def _tensors(network: Wav2Vec2) -> Iterator[Tensor]:
    channels = (1, *network.conv_dim)
    for index, kernel in enumerate(network.conv_kernel):
        layer, shape = (
            f"feature_extractor.conv_layers.{index}",
            (channels[index + 1], channels[index], kernel),
        )
        yield from linear(f"{layer}.conv", f"features/conv_{index}", shape, bias=network.conv_bias)
        if index == 0 or network.feat_extract_norm == "layer":
            yield from norm(f"{layer}.layer_norm", f"features/norm_{index}", shape[0])

    width, taps = network.hidden_size, network.num_conv_pos_embeddings
    yield from norm("feature_projection.layer_norm", "embedding/feature_norm", channels[-1])
    yield from linear("feature_projection.projection", "embedding/projection", (width, channels[-1]))
    theirs, ours = "encoder.pos_conv_embed.conv", "embedding/positions"
    group = width // network.num_conv_pos_embedding_groups
    yield Tensor(f"{theirs}.parametrizations.weight.original0", f"{ours}/length", (1, 1, taps))
    yield Tensor(f"{theirs}.parametrizations.weight.original1", f"{ours}/direction", (width, group, taps))
    yield Tensor(f"{theirs}.bias", f"{ours}/bias", (width,))
    yield from norm("encoder.layer_norm", "final_norm" if network.pre_norm else "embedding/norm", width)
    yield from blocks(network, "encoder.layers", _BLOCK)


WAV2VEC2 = Layout(
    model_type="wav2vec2",
    network=Wav2Vec2,
    tensors=_tensors,
    implemented={
        "hidden_act": "gelu",
        "feat_extract_activation": "gelu",
        "add_adapter": False,
        "adapter_attn_dim": None,
    },
    written={"mask_time_prob": 0.0},  # or transformers looks for the vector that masks frames in training
)
