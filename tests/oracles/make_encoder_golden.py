"""Writes tiny random encoder checkpoints, and the states that transformers computes with them.

Run it with the `oracles` extra installed: python tests/oracles/make_encoder_golden.py
"""

import json
import string
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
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
SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
CASES = [
    ["good"],
    ["The films, a Café and zebras!"],
    ["the plot was not very good and the cast was poorly dull 1 2 3"],
    ["a great film", "the plot is bad"],
    ["a very dull film and " * 10],
    ["good and great " * 10, "the cast was poor " * 4],
]
CLIP_LENGTHS = [400, 1999, 5519, 5520]  # one frame; a partial frame; each side of a bucket's edge


def random_model(config):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        # The usual start has zero biases and near-linear blocks, which would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def hidden_states(model, inputs):
    with torch.no_grad():
        output = model(**inputs, output_hidden_states=True)
    # Versions of transformers differ on whether a pre-norm model's last entry has had the final norm.
    return torch.cat([*output.hidden_states[:-1], output.last_hidden_state]).numpy()


def write_text(name, config, tokenizer, cases):
    model, states = random_model(config), {}
    for index, case in enumerate(cases):
        inputs = tokenizer(*case, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        states[str(index)] = hidden_states(model, inputs)
    safetensors.numpy.save_file(states, OUT / f"{name}_states.safetensors", {"cases": json.dumps(cases)})

    model.save_pretrained(OUT / name)
    # Published checkpoints store such settings, and a reader must override them.
    tokenizer.backend_tokenizer.enable_truncation(6)
    tokenizer.backend_tokenizer.enable_padding(length=6)
    tokenizer.backend_tokenizer.save(str(OUT / name / "tokenizer.json"), pretty=False)


def write_bert():
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=MAX_TOKENS, **SIZES)
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})
    write_text("bert", config, tokenizer, CASES)


def write_roberta():
    words = [space + word for word in WORDS.split() for space in ("Ġ", "")]  # Ġ is the byte-level space
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet, *map("".join, merges)]
    tokenizer = transformers.RobertaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=merges
    )
    config = transformers.RobertaConfig(
        vocab_size=len(tokens), max_position_embeddings=MAX_TOKENS + 2, type_vocab_size=1, **SIZES
    )
    write_text("roberta", config, tokenizer, [*CASES, ["a<pad> good film"]])


def write_wav2vec2(name, *, do_normalize, **settings):
    config = transformers.Wav2Vec2Config(
        conv_dim=(8, 6, 6, 6, 6, 6, 10), num_conv_pos_embedding_groups=3, **SIZES, **settings
    )
    model, tensors = random_model(config), {}
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=do_normalize)
    for index, length in enumerate(CLIP_LENGTHS):
        clip = np.random.default_rng(index).normal(1000, 4000, length).astype(np.int16)
        inputs = extractor(clip / 2**15, sampling_rate=16_000, return_tensors="pt")
        tensors |= {f"clip_{index}": clip, str(index): hidden_states(model, inputs)}
    safetensors.numpy.save_file(tensors, OUT / f"{name}_states.safetensors")
    model.save_pretrained(OUT / name)
    extractor.save_pretrained(OUT / name)


if __name__ == "__main__":
    write_bert()
    write_roberta()
    write_wav2vec2("wav2vec2", do_normalize=True, num_conv_pos_embeddings=8)
    write_wav2vec2(
        "wav2vec2_stable",
        do_normalize=False,
        num_conv_pos_embeddings=5,
        conv_bias=True,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )
