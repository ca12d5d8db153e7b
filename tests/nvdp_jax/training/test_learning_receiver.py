"""Randomised labels, and heads that a receiver trains on releases alone."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special, stats

import nvdp_jax
from _dp_io import checkpoints
from nvdp_jax import Model, Release
from nvdp_jax._cli import main
from nvdp_jax._privacy.label_noise import LabelNoise
from nvdp_jax._tasks import Classes, Scores

pytestmark = pytest.mark.usefixtures("_workplace")

THREE, STARS = Classes(("a", "b", "c")), Scores(1.0, 5.0, 3.5, 1.2)


@pytest.mark.parametrize(
    ("task", "epsilon", "label", "own"),
    [
        *((THREE, 1.0, label, own) for label, own in [("a", 0), ("c", 2), (None, None), ("unseen", None)]),
        *((STARS, 3.0, score, own) for score, own in [(-9.0, 0), (3.0, 1), (5.0, 2), (1e9, 2), (None, None)]),
    ],
)
def test_a_labels_own_answer_is_exactly_e_to_the_epsilon_times_as_likely(task, epsilon, label, own):
    counts = np.bincount(LabelNoise(task, epsilon).draw([label] * 30_000, insecure_seed=0))
    odds = np.where(np.arange(3) == own, math.exp(epsilon), 1)
    assert stats.chisquare(counts, 30_000 * odds / odds.sum()).pvalue > 1e-3


def test_label_noise_is_secret_unless_seeded():
    first, second = (LabelNoise(THREE, 1.0).draw(["a"] * 200, insecure_seed=None) for _ in range(2))
    assert (first != second).any()


def test_the_corrected_losses_are_least_at_the_true_labels():
    noise = LabelNoise(THREE, 1.0)
    loss, goals = noise.objective(noise.draw(["a"] * 28_000 + ["b"] * 12_000, insecure_seed=0))
    rows, counts = np.unique(goals, axis=0, return_counts=True)
    best = optimize.minimize(lambda z: float(loss(z, rows) @ counts), np.zeros(3), method="Powell").x
    np.testing.assert_allclose(special.softmax(best), [0.7, 0.3, 0], atol=0.03)

    noise = LabelNoise(STARS, 2.0)
    _, goals = noise.objective(noise.draw([4.0] * 40_000, insecure_seed=0))
    assert STARS.predictions(goals.mean(axis=0, keepdims=True)) == pytest.approx([4.0], abs=0.03)


@pytest.mark.parametrize("epsilon", [0.1, 0.2, 2.0])
def test_the_epsilons_add_and_round_up(epsilon):
    release = Model.load("model_v1_cap").release("reviews.csv", label_epsilon=epsilon)
    assert 0 <= Fraction(release.privacy.epsilon) - 30 - Fraction(epsilon) < 1e-14
    assert release.privacy.mechanism["label_epsilon"] == epsilon


def test_a_file_with_labels_shows_nothing_of_the_true_ones_but_the_answers():
    seen, model = [], Model.load("model_v1_cap")
    for name, labels in {"a": ["liked", "liked"], "b": ["secret", ""]}.items():
        model.release([{"sentence": "good", "label": x} for x in labels], label_epsilon=1).save(name)
        tensors, metadata = checkpoints.read_tensors(Path(name))
        seen.append(({key: value.shape for key, value in tensors.items()}, metadata))
    assert seen[0] == seen[1]
    assert seen[0][0] == {"z": (2, 1, 3), "labels": (2,)}
    checkpoints.write_tensors(Path("bad"), tensors | {"labels": np.int32([0, 2])}, metadata)
    with pytest.raises(ValueError, match="bad is damaged: its labels"):
        Release.load("bad")


@pytest.mark.optimised
@pytest.mark.parametrize("label_epsilon", [1.0, 1e39])
def test_a_head_does_not_memorise_a_small_releases_flipped_labels(label_epsilon):
    def release(rows, seed):
        mean = np.eye(8)[0] * np.resize([1, -1], (rows, 1, 1))
        cap, noise = nvdp_jax.Cap(slots=1, dim=8, epsilon=8), LabelNoise(Classes(("a", "b")), label_epsilon)
        sample = nvdp_jax.release(nvdp_jax.Posterior(mean, mean), cap, insecure_seed=seed)
        labels = noise.draw(["a", "b"] * (rows // 2), insecure_seed=seed + 1)
        return Release(sample=sample, privacy=None, model_id="", labels=labels, _label_noise=noise)

    unseen = release(1000, 9)
    for seed in (0, 2, 4):
        predicted = nvdp_jax.fit(release(100, seed)).predict(unseen)
        assert np.mean(np.array(predicted) == ["a", "b"] * 500) > 0.9


def write(name, header, rows):
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))


def test_a_receiver_learns_from_randomised_labels_or_its_own(run_command, monkeypatch):
    monkeypatch.setattr("nvdp_jax._training.receiver_head._STEPS", 200)
    pairs = [("a good plot", "liked"), ("a bad film", "disliked")] * 200
    write("data.csv", ("sentence", "label"), pairs)
    release = ["release", "data.csv", "--model", "model_v1_cap", "--out", "z", "--label-epsilon", 1]
    assert run_command(main, *release, "--json").json["privacy"]["epsilon"] == 31
    assert 0.15 < np.mean(Release.load("z").labels != [1, 0] * 200) < 0.4
    assert run_command(main, "fit", "z", "--out", "noisy", "--json").json["records"] == 400
    evaluate = ["evaluate", "data.csv", "--model", "model_v1_cap", "--receiver", "noisy", "--json"]
    assert run_command(main, *evaluate).json["score"] > 0.95

    # Another task, with labels for some rows only and in another order.
    write("own.csv", ("Row", "topic"), [("", ""), *((float(row), "xy"[row % 2]) for row in range(61, 0, -1))])
    fitted = run_command(
        main, "fit", "z", "--out", "own", "--labels", "own.csv", "--label-column", "topic", "--json"
    )
    assert fitted.json["privacy"] == json.loads(Path("own/privacy.json").read_bytes())
    assert "labels" in fitted.json["privacy"]["not_covered"][0]
    write("both.csv", ("sentence", "label", "topic"), [("a good plot", "y", "x"), ("a bad film", "x", "y")])
    assert run_command(main, "evaluate", "both.csv", *evaluate[2:5], "own", "--json").json["score"] == 1
    run_command(main, "predict", "z", "--model", "own", "--predictions", "p.csv")
    assert [line.split(",")[1] for line in Path("p.csv").read_text().split()[1:]] == ["x", "y"] * 200


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"label": "a"}, {"label": "b"}], "has 2 rows and the release has 8"),
        ([{"row": 8, "label": "a"}, {"row": 0, "label": "b"}], "rows 0 to 7"),
        ([{"row": 1, "label": "a"}, {"row": 1, "label": "b"}], "none twice"),
    ],
)
def test_labels_that_do_not_line_up_are_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        nvdp_jax.fit(Release.load("release_v1_cap.safetensors"), rows)


def test_a_task_agnostic_model_serves_a_task_it_never_saw(run_command):
    words = ["good", "bad", "dull", "great"]
    write("texts.csv", ("text",), [(f"{word} {word} {digit}",) for digit in range(10) for word in words])
    options = ["--encoder", "bert", "--release-epsilon", 40, "--task-agnostic", "--insecure-seed", 0]
    run_command(main, "train", "texts.csv", "--out", "m", *options)
    assert json.loads(Path("m/nvdp.json").read_bytes())["mechanism"]["dim"] == 11
    model = Model.load("m")
    receiver = nvdp_jax.fit(model.release("texts.csv", insecure_seed=0), [{"label": w} for w in words * 10])
    release = model.release("texts.csv", insecure_seed=1)
    assert np.mean(np.array(receiver.predict(release)) == words * 10) > 0.8

    release.save("z")
    for arguments, message in [
        (["predict", "z", "--predictions", "p.csv"], "`nvdp fit`"),
        (["evaluate", "texts.csv"], "`nvdp fit`"),
        (["release", "texts.csv", "--out", "y", "--label-epsilon", 1], "task-agnostic"),
    ]:
        outcome = run_command(main, *arguments, "--model", "m")
        assert (outcome.status, message in outcome.err) == (2, True)
