"""How Hugging Face checkpoints store `Bert` and `Roberta`."""

import dataclasses

from _dp_nn.tensor_map import Entries, Entry, norm
from nvdp_jax.encoders._architecture import Architecture, block_entries
from nvdp_jax.encoders._text.bert import Bert, Roberta
from nvdp_jax.encoders._text.tokenizing import Tokenizer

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


def _entries(network: Bert) -> Entries:
    return {
        "embedding/words/embedding": Entry(("embeddings.word_embeddings.weight",)),
        "embedding/types/embedding": Entry(("embeddings.token_type_embeddings.weight",)),
        "embedding/positions/embedding": Entry(("embeddings.position_embeddings.weight",)),
        **norm("embedding/norm", "embeddings.LayerNorm"),
        **block_entries("encoder.layer", _BLOCK),
    }


BERT = Architecture(
    model_type="bert",
    audio=False,
    network=Bert,
    entries=_entries,
    reader=Tokenizer,
    required_settings={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
)
ROBERTA = dataclasses.replace(BERT, model_type="roberta", network=Roberta)
