"""Contestants in releasing text, in comparing all pairs of posteriors, and in accounting."""

import importlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

import accounting
import nvdp_jax
from nvdp_jax._columns import input_columns
from nvdp_jax._divergences import empirical, pairwise

from races import inputs
from races.timing import Runner

POSTERIORS, VALUES, ORDER = 10_000, 256, 1.1
CHECKED = 100  # the rows whose divergences from all others are compared


def write_model(encoder: str, glue: str, folder: str) -> Runner:
    rows = [{"text": text, "label": row % 2} for row, text in enumerate(inputs.sentences(glue, 16))]
    nvdp_jax.train(rows, encoder=encoder, release_epsilon=8, mechanism="cap", epochs=1).save(folder)
    return Runner(lambda: None)


def release(folder: str, glue: str, rows: int, cache: str = "") -> Runner:
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model, texts = nvdp_jax.Model.load(Path(folder)), inputs.sentences(glue, rows)

    def mean_states() -> np.ndarray:
        encoder: Any = model._encoder
        items = [item for text in texts[:64] if (item := encoder.prepare((text,)))]
        states = input_columns.states(encoder, items, (max(model._layers),))
        return np.stack([row.values.mean(axis=0, dtype=np.float32) for row in states])

    return Runner(lambda: model.release([{"text": text} for text in texts]), mean_states)


def train(encoder: str, glue: str, rows: int) -> Runner:
    """`nvdp train` with its defaults, from loading the encoder on."""
    table = [{"sentence": text, "label": label} for text, label in inputs.labelled_sentences(glue, rows)]
    return Runner(lambda: nvdp_jax.train(table, encoder=encoder, release_epsilon=8))


def encode_once(folder: str, glue: str, rows: int) -> Runner:
    """The states that training starts from."""
    model, texts = nvdp_jax.Model.load(Path(folder)), inputs.sentences(glue, rows)
    encoder: Any = model._encoder
    return Runner(
        lambda: input_columns.states(encoder, [encoder.prepare((x,)) for x in texts], model._layers)
    )


def _posterior(shared: bool) -> nvdp_jax.Posterior:
    mean, log_std = np.random.default_rng(0).standard_normal((2, POSTERIORS, 1, VALUES), np.float32)
    return nvdp_jax.Posterior(mean / 16, log_std * (0 if shared else 0.05))


def all_pairs(shared: bool, every_order: bool = False) -> Runner:
    """The greatest divergence, the infinite pairs and the Bayesian epsilon, at one order or the best."""
    posterior = _posterior(shared)
    return Runner(
        lambda: (
            empirical.measure(posterior, order=ORDER, delta=1e-5)
            if every_order
            else empirical._sweep(pairwise.PosteriorRows(posterior), ORDER - 1, 1e-5)
        ),
        lambda: pairwise.PosteriorRows(posterior).larger(slice(CHECKED), slice(None), ORDER - 1).max(axis=1),
    )


def chunked_numpy(shared: bool) -> Runner:
    """The textbook formula in float64, on chunks that fit the cache, for the first rows alone."""
    mean, log_std = (np.asarray(field, float)[:, 0] for field in _posterior(shared)[:2])
    variance, greatest = np.exp(2 * log_std), np.zeros(CHECKED)

    def divergence(p: slice, q: slice) -> np.ndarray:
        mixed = ORDER * variance[q] + (1 - ORDER) * variance[p]
        logs = np.log(mixed) / 2 - (1 - ORDER) * log_std[p] - ORDER * log_std[q]
        return np.sum(ORDER * (mean[p] - mean[q]) ** 2 / (2 * mixed) - logs / (ORDER - 1), axis=-1)

    def step() -> None:
        for row in range(CHECKED):
            own = slice(row, row + 1)
            for others in pairwise.blocks(POSTERIORS, 50):
                greatest[row] = max(
                    greatest[row], divergence(own, others).max(), divergence(others, own).max()
                )

    return Runner(step, lambda: greatest)


def one_product(precision: str) -> Runner:
    mean = np.asarray(_posterior(True).mean[:, 0], precision)
    other, out = mean.T.copy(), np.empty((POSTERIORS, POSTERIORS), precision)
    return Runner(lambda: np.matmul(mean, other, out=out))


def account(ours: bool) -> Runner:
    peer = importlib.import_module("dp_accounting")

    def query() -> np.ndarray:
        if ours:
            return np.array(accounting.epsilon(2.0, delta=1e-6, adjacency="add_remove"))
        return np.array(peer.pld.PLDAccountant().compose(peer.GaussianDpEvent(2.0)).get_epsilon(1e-6))

    return Runner(query, query)
