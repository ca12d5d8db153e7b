import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nvdp_jax.encoders._load import load

CHECKPOINT = Path(__file__).parent / "data" / "wav2vec2"


@pytest.fixture(scope="module")
def encoder():
    return load(CHECKPOINT)


def tone(rate, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def clip(path, samples, rate=16_000, subtype=None):
    soundfile.write(path, samples, rate, subtype)
    return (str(path),)


def waveform(encoder, cells):
    item = encoder.prepare(cells)
    inputs = encoder.collate([item], rows=1, length=item.length)
    return inputs.waveform[0, : inputs.samples[0]]


@pytest.mark.parametrize(
    ("name", "subtype", "rate"),
    [
        ("a.wav", "PCM_16", 8_000),
        ("a.wav", "FLOAT", 44_101),
        ("a.flac", "PCM_24", 96_000),
        ("a.ogg", "VORBIS", 22_050),
        ("a.ogg", "OPUS", 48_000),
    ],
)
def test_every_format_and_rate_gives_the_same_normalised_waveform(encoder, tmp_path, name, subtype, rate):
    stereo = np.stack([0 * tone(rate), tone(rate)], axis=1)
    found, expected = waveform(encoder, clip(tmp_path / name, stereo, rate, subtype)), tone(16_000)
    assert abs(len(found) - len(expected)) <= 1
    np.testing.assert_allclose(found[500:7500], expected[500:7500] / expected.std(), atol=0.1)


def test_lengths_are_frames_and_a_clip_is_cut_only_past_the_limit(tmp_path):
    encoder = load(CHECKPOINT, max_tokens=2)
    items = [encoder.prepare(clip(tmp_path / "a.wav", np.zeros(n))) for n in (400, 719, 720, 1039, 1040)]
    assert [item.length for item in items] == [1, 1, 2, 2, 2]
    assert [item.cut for item in items] == [False] * 4 + [True]
    assert load(CHECKPOINT, max_tokens=5000).max_tokens == 1000


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_the_end_of_a_long_file_is_not_read(tmp_path, rate):
    samples = np.r_[tone(rate, 0.25), np.nan]
    item = load(CHECKPOINT, max_tokens=10).prepare(clip(tmp_path / "a.wav", samples, rate, "FLOAT"))
    assert (item.length, item.cut) == (10, True)


@pytest.mark.parametrize(
    ("samples", "rate"),
    [
        (np.zeros(0), 16_000),
        (np.zeros(399), 16_000),
        (np.zeros(1), 48_000),
        (np.full(800, np.nan), 16_000),
        (np.r_[np.zeros(800), -np.inf], 8_000),
        (np.full(800, 1e38), 16_000),
        (np.zeros(800), 1),
        (np.zeros(80_000), 2_000_000),
        (np.zeros((800, 9)), 16_000),
    ],
)
def test_clips_without_usable_sound_give_none(encoder, tmp_path, samples, rate):
    assert encoder.prepare(clip(tmp_path / "a.wav", samples, rate, "FLOAT")) is None


def test_paths_without_a_clip_give_none_and_are_named(encoder, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe.wav")
    (tmp_path / "empty.wav").touch()
    for name in ("text.wav", "text.raw"):
        (tmp_path / name).write_text("not audio" * 200)
    clip(tmp_path / "torn.flac", tone(16_000))
    os.truncate(tmp_path / "torn.flac", 60)
    names = [*(path.name for path in tmp_path.iterdir()), "missing.wav", "", "a\0b", "a" * 5000, "\ud800"]
    assert [encoder.prepare((str(tmp_path / name),)) for name in names] == [None] * len(names)
    warnings = capsys.readouterr().err
    assert warnings.count("cannot read") == len(names)
    assert "missing.wav': it does not exist" in warnings


def test_the_same_samples_share_a_key_whatever_the_file(encoder, tmp_path):
    samples = (tone(16_000) * 2**15).astype(np.int16)
    clips = [("a.wav", samples), ("b.flac", samples), ("c.wav", -samples)]
    keys = [encoder.prepare(clip(tmp_path / name, content)).key for name, content in clips]
    assert keys[0] == keys[1] != keys[2]


def test_a_clip_that_changes_while_in_use_is_named(encoder, tmp_path):
    item = encoder.prepare(clip(tmp_path / "a.wav", tone(16_000)))
    clip(tmp_path / "a.wav", -tone(16_000))
    with pytest.raises(OSError, match=r"a\.wav changed"):
        encoder.collate([item], rows=1, length=32)


def test_settings_come_from_a_processor_or_are_assumed_aloud(tmp_path, capsys):
    folder = Path(shutil.copytree(CHECKPOINT, tmp_path / "model"))
    (folder / "preprocessor_config.json").unlink()
    cells = clip(tmp_path / "a.wav", tone(8_000), 8_000)
    assert len(waveform(load(folder), cells)) == 8_000
    assert "assuming normalised audio at 16 kHz" in capsys.readouterr().err
    settings = {"feature_extractor": {"sampling_rate": 8_000, "do_normalize": False}}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    np.testing.assert_allclose(waveform(load(folder), cells), tone(8_000), atol=1e-4)


@pytest.mark.parametrize("module", ["soundfile", "soxr"])
def test_a_missing_extra_is_named_on_loading(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match="`audio` extra"):
        load(CHECKPOINT)
