"""What one row holds never changes, by a single bit, what is computed for another."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soundfile

from _dp_io.tables import reading
from nvdp_jax import Model, Release
from nvdp_jax._columns import input_columns
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._networks.pooling import PoolingNetwork, sender_shapes
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._training import dp_sgd_examples
from nvdp_jax.encoders import _encoder
from nvdp_jax.encoders._load import load
from nvdp_jax.encoders._text.bert import Bert

DATA = Path(__file__).parents[1] / "data"
CLEAN = ["good film", "a plot", "bad cast", "the film", "fine plot", "poor film"]
SPOILT = ["dull film", *CLEAN[1:3], "very dull", *CLEAN[4:]]
BAD, OTHERS = [0, 3], [1, 2, 4, 5]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leaky(Bert):
    """A row that is not finite turns every slot into NaN, or else `hides` the damage in finite values."""

    hides: bool

    def embed(self, params, inputs):
        x = super().embed(params, inputs)
        x += 1e-3 * jnp.arange(len(x))[:, None, None] * jnp.arange(x.shape[-1])  # a change of slot shows too
        return jnp.where(jnp.isfinite(x).all(), x, 0 * x if self.hides else jnp.nan)


class Uneven(PoolingNetwork):
    """Its result depends on the slot, as rounding does for some shapes and processors."""

    def __call__(self, tokens, rows):
        posterior = super().__call__(tokens, rows)
        return posterior._replace(mean=posterior.mean + 1e-6 * jnp.arange(rows)[:, None, None])


@functools.cache
def leaky(name="cap", hides=False):
    """A stored model with a `Leaky` encoder, in which the embedding of "dull" is infinite."""
    model = Model.load(DATA / f"model_v1_{name}")
    encoder = model._encoder
    params = jax.tree.map(np.array, encoder.params)
    params["embedding"]["words"]["embedding"][encoder.prepare(("dull",)).ids[1]] = np.inf
    network = Leaky(**dataclasses.asdict(encoder.network), hides=hides)
    return dataclasses.replace(model, _encoder=dataclasses.replace(encoder, network=network, params=params))


def table(texts):
    return reading.read([{"sentence": text} for text in texts])


def released(model, texts, **options):
    return model.release(table(texts), insecure_seed=0, **options)


@pytest.mark.parametrize(("name", "hides"), [("cap", False), ("cap", True), ("nvib", False)])
@pytest.mark.parametrize("no_privacy", [False, True])
def test_a_bad_row_releases_the_fixed_point_and_changes_no_other(capsys, name, hides, no_privacy):
    clean, spoilt, blank = (
        released(leaky(name, hides), texts, no_privacy=no_privacy).sample
        for texts in (CLEAN, SPOILT, [""] * len(CLEAN))
    )
    assert capsys.readouterr().err.count("not finite for 2 of 6 rows") == 1
    assert (clean.z != blank.z).any(axis=(1, 2)).all()
    for found, own, fixed in zip(*map(jax.tree.leaves, jax.device_get((spoilt, clean, blank))), strict=True):
        np.testing.assert_array_equal(found[OTHERS], own[OTHERS])
        np.testing.assert_array_equal(found[BAD], fixed[BAD])


def test_a_bad_row_adds_nothing_to_private_training_and_changes_no_other():
    model = leaky()
    clean, spoilt = (
        dp_sgd_examples.read(table(texts), model._encoder, ["sentence"], model._layers, None, None)
        for texts in (CLEAN, SPOILT)
    )
    np.testing.assert_array_equal(spoilt.means[OTHERS], clean.means[OTHERS])
    assert (np.flatnonzero(spoilt.usable).tolist(), spoilt.means[BAD].any()) == (OTHERS, False)


def test_a_bad_row_has_no_tokens_in_a_published_models_release(tmp_path):
    model = leaky("paper")
    released(model, SPOILT, no_privacy=True).save(tmp_path / "release")
    found, clean = Release.load(tmp_path / "release").sample, released(model, CLEAN, no_privacy=True).sample
    np.testing.assert_array_equal(np.asarray(found.z)[OTHERS], np.asarray(clean.z)[OTHERS])
    assert np.isfinite(found.log_pi).sum(axis=1).tolist() == [1, 5, 5, 1, 5, 5]  # the prior, then the tokens


def test_training_that_is_not_private_refuses_a_bad_row():
    model = leaky()
    with pytest.raises(ValueError, match="cannot train on states that are not finite"):
        input_columns.states(
            model._encoder, [model._encoder.prepare((text,)) for text in SPOILT], model._layers
        )


def test_a_clean_batch_takes_one_pass_and_one_bad_row_only_a_few(monkeypatch):
    passes, states = [], _encoder._states
    monkeypatch.setattr(_encoder, "_states", lambda *arguments: passes.append(1) or states(*arguments))
    released(leaky(), ["good film"] * 128)
    assert len(passes) == 1
    released(leaky(), ["good film"] * 127 + ["dull film"])
    assert len(passes) <= 1 + 16


@pytest.mark.optimised
def test_a_clips_posterior_is_the_same_whatever_slot_the_other_clips_leave_it(tmp_path):
    """The first clips are unusable, silent, huge or of another length, so the rest move between slots."""
    encoder, random = load(DATA / "wav2vec2"), np.random.default_rng(0)
    network = Uneven(Mechanism.calibrate("nvib", 8, delta=1e-5, slots=None, dim=None))
    shapes = sender_shapes(network, width=encoder.width)
    sender = CertifiedSender(network, jax.tree.map(lambda x: random.normal(0.02, 0.2, x.shape), shapes))
    samples = encoder.network.most_samples(48)  # ten to a batch, which no vector instruction divides

    def item(sound):
        soundfile.write(path := tmp_path / f"{random.integers(2**62)}.wav", sound, 16_000, "FLOAT")
        return encoder.prepare((str(path),))

    ordinary = [item(random.normal(0, 0.1, samples)) for _ in range(20)]
    odd = [
        *(item(np.full(samples, value)) for value in (np.nan, np.inf, 1e38, 0.0, 1e11)),
        item(np.ones(800)),
    ]
    before, after = (sender.encode(encoder, first + ordinary[6:], (1, 2)) for first in (ordinary[:6], odd))
    assert len(np.unique(before.mean, axis=0)) == 20
    for clean, found in zip(before, after, strict=True):
        np.testing.assert_array_equal(found[6:], clean[6:])
