import json
import os
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nvdp_jax.encoders._load import load

CHECKPOINT = Path(__file__).parents[1] / "data" / "wav2vec2"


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


def test_a_flac_file_that_does_not_state_its_length_is_read_to_its_end(encoder, tmp_path):
    path = CHECKPOINT.parent / "saved_by_tools" / "unknown_length.flac"
    stated = bytearray(path.read_bytes())
    stated[22:26] = struct.pack(">I", 16_000)  # STREAMINFO's count of samples
    (tmp_path / "stated.flac").write_bytes(stated)
    expected = soundfile.read(tmp_path / "stated.flac")[0]
    assert len(expected) == 16_000
    np.testing.assert_allclose(
        waveform(encoder, (str(path),)), (expected - expected.mean()) / expected.std(), atol=1e-4
    )


@pytest.mark.parametrize(("whole", "data"), [(0, 0), (36, 0), (2**32 - 1, 0), (2**32 - 1, 2**32 - 1)])
def test_a_wav_file_whose_sizes_were_never_filled_in_is_read_to_its_end(encoder, tmp_path, whole, data):
    cells = clip(path := tmp_path / "a.wav", tone(44_100), 44_100)
    expected, content = waveform(encoder, cells), bytearray(path.read_bytes())
    content[4:8], content[40:44] = struct.pack("<I", whole), struct.pack("<I", data)
    path.write_bytes(content)
    np.testing.assert_array_equal(waveform(encoder, cells), expected)


def test_a_tag_after_a_flac_files_sound_is_not_decoded(encoder, tmp_path):
    cells = clip(path := tmp_path / "a.flac", tone(16_000))
    path.write_bytes(path.read_bytes() + b"TAG" + bytes(125))
    assert len(waveform(encoder, cells)) == 8_000


@pytest.mark.parametrize(
    ("gains", "warnings"),
    [
        ([1, -1], 1),
        ([1, -0.8], 1),
        ([1, 1, -1, -1], 1),
        ([1, 1], 0),
        ([1] + [0] * 7, 0),
        ([0, 0], 0),
        ([1], 0),
    ],
)
def test_channels_that_cancel_are_pointed_out_once(encoder, tmp_path, capsys, gains, warnings):
    waveform(encoder, clip(tmp_path / "a.wav", 0.1 + np.outer(tone(16_000), gains)))
    assert capsys.readouterr().err.count("a.wav' cancel") == warnings


def test_on_windows_a_name_reaches_libsndfile_as_wide_characters(encoder, tmp_path, monkeypatch):
    class WindowsLibrary:
        def sf_wchar_open(self, name, *rest):
            return library.sf_open(os.fsencode(name), *rest)

        def sf_open(self, name, *rest):
            return library.sf_open(os.fsencode(name.decode("cp1252", "replace")), *rest)

        def __getattr__(self, name):
            return getattr(library, name)

    cells, library = clip(tmp_path / "café 好.wav", tone(16_000)), soundfile._snd
    with monkeypatch.context() as patch:
        patch.setattr(soundfile, "_snd", WindowsLibrary())
        patch.setattr(sys, "platform", "win32")
        item = encoder.prepare(cells)
    assert item.length == 24


def test_a_name_that_is_not_utf_8_is_read(encoder, tmp_path):
    clip(tmp_path / "a.wav", tone(16_000))
    path = (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    assert encoder.prepare((str(path),)).length == 24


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
