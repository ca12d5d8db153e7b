"""Regression, fine-tuning and speech, through the commands."""

import csv
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile

import nvdp_jax
from nvdp_jax._cli import main
from nvdp_jax.encoders._load import load

pytestmark = pytest.mark.usefixtures("_workplace")


def test_a_fine_tuned_roberta_scores_pairs_on_the_labels_own_scale(run_command):
    values = {"poor": 100.5, "dull": 120.5, "good": 160.5, "great": 200.5}
    rows = [(f"the {digit}", word, value) for digit in range(8) for word, value in values.items()]
    Path("t.tsv").write_text(
        "".join("\t".join(map(str, row)) + "\n" for row in [("sentence1", "sentence2", "score"), *rows])
    )
    options = [
        "--encoder",
        "roberta",
        "--release-epsilon",
        40,
        "--fine-tune",
        "--epochs",
        40,
        "--insecure-seed",
        0,
    ]
    assert "scores from 100.5 to 200.5" in run_command(main, "train", "t.tsv", "--out", "m", *options).out
    gaps = jax.tree.map(np.subtract, load("m/encoder").params, load("roberta").params)
    assert np.linalg.norm([np.linalg.norm(gap) for gap in jax.tree.leaves(gaps)]) > 0.1

    found = run_command(main, "evaluate", "t.tsv", "--model", "m", "--json").json
    assert (found["metric"], [*found["metrics"]], found["certified"]["epsilon"]) == (
        "pearson",
        ["pearson", "spearman"],
        40,
    )
    assert found["score"] > 0.95

    run_command(main, "release", "t.tsv", "--model", "m", "--out", "z", "--label-epsilon", 12)
    run_command(main, "fit", "z", "--out", "own")
    for head in ("m", "own"):
        run_command(main, "predict", "z", "--model", head, "--predictions", f"{head}.csv")
        header, *predicted = csv.reader(Path(f"{head}.csv").read_text().splitlines())
        assert header == ["row", "prediction"]
        assert np.abs(np.float32(predicted)[:, 1] - [row[2] for row in rows]).mean() < 8


def test_speech_is_released_clip_by_clip_and_a_bad_clip_keeps_its_row(run_command):
    Path("set/clips").mkdir(parents=True)
    lines, random = ["file,label"], np.random.default_rng(0)
    for index in range(24):
        rate, suffix, channels = [(8000, "wav", 1), (44100, "flac", 2), (16000, "ogg", 1)][index % 3]
        time = np.arange(int(rate * random.uniform(0.15, 0.3))) / rate
        label, pitch = [("low", 200), ("high", 3000)][index % 2]
        soundfile.write(
            f"set/clips/{index}.{suffix}",
            np.tile(0.3 * np.sin(2 * np.pi * pitch * time)[:, None], channels),
            rate,
        )
        lines.append(f"clips/{index}.{suffix},{label}")
    Path("set/all.csv").write_text("\n".join(lines))
    run_command(
        main,
        "train",
        "set/all.csv",
        "--encoder",
        "wav2vec2",
        "--out",
        "m",
        "--release-epsilon",
        20,
        "--epochs",
        150,
        "--insecure-seed",
        0,
    )
    assert json.loads(Path("m/nvdp.json").read_bytes())["audio_column"] == "file"
    assert (
        run_command(main, "evaluate", "set/all.csv", "--model", "m", "--json").json["metrics"]["macro_f1"]
        > 0.9
    )

    Path("set/clips/broken.wav").write_bytes(b"RIFF")
    soundfile.write("set/clips/click.wav", np.ones(5), 8000)
    Path("set/new.csv").write_text(
        "path\nclips/broken.wav\nclips/1.flac\nlost.wav\nclips/click.wav\nclips/0.wav\n"
    )
    outcome = run_command(
        main, "release", "set/new.csv", "--model", "m", "--out", "z", "--audio-column", "path"
    )
    assert "3 of 5 rows have no usable clip" in outcome.err
    np.testing.assert_allclose(
        np.linalg.norm(nvdp_jax.Release.load("z").sample.z, axis=2), np.ones((5, 1)), atol=1e-5
    )
    model = nvdp_jax.Model.load("m")
    together = model.release("set/new.csv", audio_column="path", no_privacy=True).sample.z
    alone = model.release([{"file": Path("set/clips/0.wav")}], no_privacy=True).sample.z
    np.testing.assert_allclose(together[4], alone[0], atol=1e-5)


def test_a_pairs_release_ignores_its_neighbours():
    pairs = [
        {"sentence1": "good", "sentence2": "a bad film", "label": 0},
        {"sentence1": "a dull plot", "sentence2": "fine", "label": 1},
    ]
    model = nvdp_jax.train(pairs, encoder="bert", release_epsilon=8, epochs=5, insecure_seed=0)
    alone = [model.release([pair], no_privacy=True).sample.z[0] for pair in pairs]
    np.testing.assert_allclose(model.release(pairs * 3, no_privacy=True).sample.z, alone * 3, atol=1e-5)
