"""Writes a tiny MPNet as a model's folder stores it, with the ids and states that transformers gives.

Run it with the `oracles` extra installed, after make_encoder_golden.py. The folder is also the stored sample
of its format, so give the new one another name when that format changes.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.numpy import save_file

from nvdp_jax.encoders._load import load

DATA = Path(__file__).parents[1] / "nvdp_jax" / "data"
NAME, MAX_TOKENS = "graph_v1", 24
CASES = [["A good film"], ["the <pad> plot"], ["good film", "a bad plot"], ["very " * 30 + "dull"]]


def main():
    words = json.loads((DATA / "bert" / "tokenizer.json").read_bytes())["model"]["vocab"]
    vocabulary = {word: index for index, word in enumerate(["<s>", "<pad>", "</s>", "<mask>", *words])}
    tokenizer = transformers.MPNetTokenizer(vocab=vocabulary)
    torch.manual_seed(0)
    config = transformers.MPNetConfig(
        vocab_size=len(vocabulary),
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=MAX_TOKENS + 2,
    )
    model = transformers.MPNetModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    shutil.rmtree(DATA / NAME, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        load(source).write(DATA / NAME)
    tensors = {}
    for row, case in enumerate(CASES):
        inputs = tokenizer(*case, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        tensors[f"ids_{row}"] = inputs["input_ids"][0].numpy()
        tensors[str(row)] = torch.cat(model(**inputs, output_hidden_states=True).hidden_states).numpy()
    save_file(tensors, DATA / f"{NAME}_states.safetensors", {"cases": json.dumps(CASES)})


if __name__ == "__main__":
    main()
