"""Where Hugging Face checkpoints keep the parameters of `Bert` and `Roberta`."""

import dataclasses
from collections.abc import Iterator

from nvdp_jax.encoders._checkpoint import Layout, Tensor, blocks, norm
from nvdp_jax.encoders._text.bert import Bert, Roberta

_BLOCK = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def _tensors(network: Bert) -> Iterator[Tensor]:
    width = network.hidden_size
    for theirs, ours, rows in (
        ("word", "words", network.vocab_size),
        ("token_type", "types", network.type_vocab_size),
        ("position", "positions", network.max_position_embeddings),
    ):
        yield Tensor(f"embeddings.{theirs}_embeddings.weight", f"embedding/{ours}/embedding", (rows, width))
    yield from norm("embeddings.LayerNorm", "embedding/norm", width)
    yield from blocks(network, "encoder.layer", _BLOCK)


BERT = Layout(
    model_type="bert",
    network=Bert,
    tensors=_tensors,
    implemented={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
)
ROBERTA = dataclasses.replace(BERT, model_type="roberta", network=Roberta)
