"""Writes a tiny random BERT checkpoint, and the states that transformers computes with it.

Run it with the `oracles` extra installed: python tests/oracles/make_bert_golden.py
"""

import json
import string
from pathlib import Path

import safetensors.numpy
import torch
import transformers

OUT = Path(__file__).parents[1] / "nvdp_jax" / "data"
WORDS = "the a film plot cast is was and not very good great fine bad dull poor cafe"
VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *WORDS.split(),
    "##s",
    "##ly",
    *string.digits,
    *".,!",
]
MAX_TOKENS = 24
CASES = [
    ["good"],
    ["The films, a Café and zebras!"],
    ["the plot was not very good and the cast was poorly dull 1 2 3"],
    ["a great film", "the plot is bad"],
    ["a very dull film and " * 10],
    ["good and great " * 10, "the cast was poor " * 4],
]


def main():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=12,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=20,
        max_position_embeddings=MAX_TOKENS,
    )
    model = transformers.BertModel(config).eval()
    with torch.no_grad():
        # The usual start has zero biases and near-linear blocks, which would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})
    states = {}
    for index, case in enumerate(CASES):
        inputs = tokenizer(*case, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        with torch.no_grad():
            states[str(index)] = torch.cat(model(**inputs, output_hidden_states=True).hidden_states).numpy()
    safetensors.numpy.save_file(states, OUT / "bert_states.safetensors", {"cases": json.dumps(CASES)})

    model.save_pretrained(OUT / "bert")
    # Published checkpoints store such settings, and a reader must override them.
    tokenizer.backend_tokenizer.enable_truncation(6)
    tokenizer.backend_tokenizer.enable_padding(length=6)
    tokenizer.backend_tokenizer.save(str(OUT / "bert" / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    main()
