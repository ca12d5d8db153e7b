"""Text encoders in transformers, sentence-transformers and ONNX Runtime."""

import importlib
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

from races import inputs
from races.peers.shared import DEVICE, array
from races.timing import Runner


def _by_length(tokenizer: Any, texts: list[str], batch: int, kind: str) -> Iterator[tuple[np.ndarray, Any]]:
    """The rows of each batch of texts of like length, and their padded tokens."""
    ids = tokenizer(texts, truncation=True)["input_ids"]
    for part in np.array_split(np.argsort(list(map(len, ids))), -(-len(texts) // batch)):
        yield part, tokenizer.pad({"input_ids": [ids[row] for row in part]}, return_tensors=kind)


def encode(encoder: str, glue: str, rows: int, batch: int) -> Runner:
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    network = transformers.AutoModel.from_pretrained(encoder, add_pooling_layer=False).to(DEVICE)
    del network.encoder.layer[-1]  # a frozen release does not read it either
    texts, means = inputs.sentences(glue, rows), np.zeros((rows, network.config.hidden_size), np.float32)

    @torch.inference_mode()
    def step() -> None:
        for part, padded in _by_length(tokenizer, texts, batch, "pt"):
            mask = padded.to(DEVICE)["attention_mask"][..., None]
            means[part] = array((network(**padded).last_hidden_state * mask).sum(1) / mask.sum(1))

    return Runner(step, lambda: means[:64])


def sentence_transformers(encoder: str, glue: str, rows: int, batch: int) -> Runner:
    model = importlib.import_module("sentence_transformers").SentenceTransformer(encoder, device=DEVICE)
    texts = inputs.sentences(glue, rows)
    return Runner(lambda: model.encode(texts, batch_size=batch), lambda: model.encode(texts[:64]))


def onnx_runtime(encoder: str, glue: str, rows: int, batch: int) -> Runner:
    """What sentence-transformers does on its ONNX backend. `encoder` holds `onnx/model.onnx`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    file = huggingface_hub.hf_hub_download(encoder, "onnx/model.onnx")
    session = importlib.import_module("onnxruntime").InferenceSession(file)
    texts, means = inputs.sentences(glue, rows), np.zeros((rows, session.get_outputs()[0].shape[-1]))

    def step() -> None:
        for part, padded in _by_length(tokenizer, texts, batch, "np"):
            states = session.run(None, {**padded, "token_type_ids": np.zeros_like(padded["input_ids"])})[0]
            sums = np.einsum("bt,bth->bh", padded["attention_mask"].astype(np.float32), states)
            means[part] = sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return Runner(step, lambda: means[:64])
