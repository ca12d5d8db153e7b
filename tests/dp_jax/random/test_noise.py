import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import special, stats

from accounting._epsilon import finite_tail
from dp_jax._random import chacha, normal_noise

pytestmark = pytest.mark.optimised

KEY = np.arange(8, dtype="<u4") * 0x1F2E3D4C


def chacha20(key, nonce, blocks):
    encryptor = Cipher(algorithms.ChaCha20(key.tobytes(), bytes(4) + nonce.tobytes()), None).encryptor()
    return np.frombuffer(encryptor.update(bytes(64 * blocks)), "<u4").reshape(blocks, 16).T


def test_keystream_is_chacha20():
    nonce = np.array([7, 2**32 - 1, 123456789], "<u4")
    ours = jax.jit(chacha.keystream, static_argnums=2)(KEY, nonce, 37)
    np.testing.assert_array_equal(ours, chacha20(KEY, nonce, 37))


def from_words(words):
    """Draws from uint32[2 turns, 2, n]."""
    return jax.jit(lambda words: normal_noise.normal_from_words(lambda turn: (turn, words[turn]))[1])(words)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_each_chunk_of_noise_and_the_next_key_come_from_separate_chacha20_blocks(monkeypatch, backend):
    monkeypatch.setattr(normal_noise, "_CHUNK_BLOCKS", 3)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    streams = [chacha20(KEY, np.array([chunk, 0, 0], "<u4"), 4) for chunk in range(2)]
    high, low = np.hstack([stream[:, 1:].reshape(2, 24) for stream in streams])
    expected = np.where(low & 1, 1, -1) * special.ndtri((high + low / 2**32) / 2**33)
    next_key, noise = jax.jit(lambda key: normal_noise.normal.__wrapped__(key, 47))(KEY)
    np.testing.assert_array_equal(next_key, streams[0][:8, 0])
    np.testing.assert_allclose(noise, expected[:47], rtol=1e-5, atol=1e-6)


def test_a_far_draw_reads_on_in_a_stream_of_its_own(monkeypatch):
    def keystream(key, nonce, blocks):
        return jnp.full((16, blocks), nonce[1] << 31).at[:, 0].set(7 + nonce[1])

    monkeypatch.setattr(chacha, "keystream", keystream)
    next_key, noise = normal_noise.normal.__wrapped__(KEY, 8)
    assert next_key.tolist() == [7] * 8
    np.testing.assert_allclose(noise, -special.ndtri(2.0**-62), rtol=1e-6)


def test_noise_is_standard_normal_and_uncorrelated():
    noise = np.asarray(normal_noise.normal(KEY, 400_001)[1], np.float64)
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    spectrum = np.abs(np.fft.rfft(noise)) ** 2
    assert np.abs(np.fft.irfft(spectrum)[1:]).max() / noise.size < 6 / np.sqrt(noise.size)


def test_draws_are_accurate_out_to_the_accounted_reach():
    rng = np.random.default_rng(0)
    integers = [int.from_bytes(rng.bytes(15)) >> shift for shift in range(97) for _ in range(4)]
    signs = rng.integers(2, size=len(integers), dtype=np.uint32)
    pairs = np.array([[n >> 60 << 4 for n in integers], [n % 2**60 << 4 for n in integers]], np.uint64)
    words = np.stack([pairs >> 32, pairs % 2**32 | signs], axis=1).astype(np.uint32)
    expected = np.where(signs, 1, -1) * special.ndtri([n / 2**121 for n in integers])
    np.testing.assert_allclose(from_words(words), expected, rtol=1e-6, atol=1e-6)
    assert np.abs(expected).max() > finite_tail.REACH


def test_extreme_words_give_finite_draws():
    words = jnp.tile(jnp.array([0, 1, 2**32 - 2, 2**32 - 1], jnp.uint32), (2, 2, 1))
    draws = np.asarray(from_words(words))
    assert 12.5 < draws[0] < 13.5
    assert np.isfinite(draws).all()


@pytest.mark.parametrize(("deviation", "grid"), [(1.0, 2**-10), (0.108, 2**-14), (3000.0, 2.0)])
def test_snap_rounds_to_the_nearest_grid_point(deviation, grid):
    values = jnp.array([-0.4, 0.4, 0.6, -1000.7]) * grid
    snapped = jax.jit(normal_noise.snap, static_argnums=1)(values, deviation)
    assert np.asarray(snapped).tobytes() == (np.array([0, 0, 1, -1001], np.float32) * grid).tobytes()


def test_an_empty_draw_still_moves_the_key_on():
    np.testing.assert_array_equal(normal_noise.normal(KEY, 0)[0], chacha20(KEY, np.zeros(3, "<u4"), 1)[:8, 0])
