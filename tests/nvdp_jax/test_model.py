"""The privacy rules and stored formats, on models that version 1 of the format wrote."""

import dataclasses
import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import optimize, stats

from _dp_io import checkpoints
from nvdp_jax import Model, Receiver, Release, _tasks
from nvdp_jax._networks import pooling
from nvdp_jax._privacy.mechanisms import Mechanism

DATA = Path(__file__).parent / "data"
LABELS = ["liked", "disliked"] * 4
SCORES = {"task": "regression", "low": 0, "high": 1, "centre": 0.5, "scale": 1}


def rows(*texts):
    return [{"sentence": text} for text in texts]


def clean(model, data):
    return np.asarray(model.release(data, no_privacy=True).sample.z)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.fixture(scope="module", params=["cap", "nvib"])
def model(request):
    return Model.load(DATA / f"model_v1_{request.param}")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(DATA / "model_v1_cap", tmp_path / "model"))


@pytest.mark.parametrize(
    ("name", "delta", "shape", "confidences", "first_mean"),
    [
        ("cap", 0, (8, 1, 3), [0.9980, 0.9996, 0.9994, 0.9689], [0.18557, -0.58248, -0.79138]),
        ("nvib", 1e-5, (8, 2, 3), [0.9927, 0.7583, 0.9628, 0.7540], [0.84903, -1.02455, 0.04836]),
    ],
)
def test_version_1_files_keep_their_meaning(name, delta, shape, confidences, first_mean):
    release, model = (
        Release.load(DATA / f"release_v1_{name}.safetensors"),
        Model.load(DATA / f"model_v1_{name}"),
    )
    assert (release.privacy.epsilon, release.privacy.delta, release.sample.z.shape) == (30, delta, shape)
    assert (model.privacy.epsilon, model.privacy.delta) == (pytest.approx(30), delta)
    assert model.receiver.predict(release)[:6] == LABELS[:6]
    np.testing.assert_allclose(model.receiver.probabilities(release).max(axis=1)[:4], confidences, atol=1e-4)
    np.testing.assert_allclose(clean(model, DATA / "reviews.csv")[0, 0], first_mean, atol=1e-4)


def test_version_1_files_for_scores_and_for_the_papers_model_keep_their_meaning():
    model, release = (
        Model.load(DATA / "model_v1_scores"),
        Release.load(DATA / "release_v1_scores.safetensors"),
    )
    assert (release.privacy.epsilon, release.labels.tolist(), release._label_noise.columns[0].answers) == (
        36,
        [0, 2, 4, 6],
        7,
    )
    assert model.receiver.predict(release) == pytest.approx([1.5, 2.5054, 3.8335, 4.5], abs=1e-3)
    pair = [{"sentence1": "the 0", "sentence2": "poor"}]
    np.testing.assert_allclose(clean(model, pair)[0, 0], [-0.45664, 0.76317, 0.45721], atol=1e-4)

    model, release = Model.load(DATA / "model_v1_paper"), Release.load(DATA / "release_v1_paper.safetensors")
    assert (model.privacy.private, release.privacy.private) == (False, False)
    np.testing.assert_allclose(model.receiver.probabilities(release)[:, 0], [0.45568, 0.47069], atol=1e-4)
    assert model.evaluate(DATA / "reviews.csv", draws=1).empirical.papers_average == pytest.approx(
        23.835, rel=1e-3
    )


@pytest.mark.parametrize("name", ["cap", "nvib", "scores", "paper", "private"])
def test_saving_a_version_1_model_again_keeps_every_setting(name, tmp_path):
    model = Model.load(source := DATA / f"model_v1_{name}")
    # Column names can come from a NumPy array.
    dataclasses.replace(model, label_column=np.str_(model.label_column)).save(tmp_path / "m")
    for file in ("nvdp.json", "receiver/receiver.json"):
        before, after = (json.loads((folder / file).read_bytes()) for folder in (source, tmp_path / "m"))
        assert {key: after[key] for key in before} == before
        added = {"audio_column", "vector_column", "vector_width", "max_tokens", "paired", "averaged"}
    assert after.keys() - before.keys() <= added


def test_a_receiver_states_its_labels_or_its_score_range():
    classes, scores = (Receiver.load(DATA / f"model_v1_{name}") for name in ("cap", "scores"))
    assert (classes.labels, classes.score_range) == (("disliked", "liked"), None)
    assert (scores.labels, scores.score_range) == ((), (1.5, 4.5))


def test_a_release_file_holds_vectors_and_public_settings_only(model, tmp_path):
    """Two tables of one size give files that differ in nothing but the vectors' values."""
    seen = []
    for index, data in enumerate([rows("good", "a bad film", "fine"), rows("", "dull " * 99, "dull " * 99)]):
        model.release([row | {"id": index, "label": "liked"} for row in data]).save(tmp_path / str(index))
        tensors, metadata = checkpoints.read_tensors(tmp_path / str(index))
        seen.append(({name: (value.shape, value.dtype) for name, value in tensors.items()}, metadata))
    assert seen[0] == seen[1]
    shapes, metadata = seen[0]
    assert {name: shape for name, (shape, _) in shapes.items()} in (
        {"z": (3, 1, 3)},
        {"z": (3, 2, 3), "log_pi": (3, 2)},
    )
    assert metadata.keys() == {"format_version", "model_id", "privacy"}
    record = json.loads(metadata["privacy"])
    assert (record["private"], record["unit"], record["adjacency"]) == (True, "row", "replace_one")
    for limit in ("copies of a row", "weights", "rows used in training"):
        assert any(limit in line for line in record["not_covered"])


def test_rows_keep_their_order_and_never_influence_each_other(model):
    data = rows(
        "the plot is very dull and the cast is poor", "good", None, "fine " * 50, "a bad film", "great"
    )
    alone = np.concatenate([clean(model, [row]) for row in data])
    assert len(np.unique(alone.round(3), axis=0)) == len(data)
    np.testing.assert_allclose(clean(model, data), alone, atol=1e-6)
    np.testing.assert_allclose(clean(model, data[::-1] * 40)[-6:], alone[::-1], atol=1e-6)


def test_a_row_that_overflows_the_encoder_leaves_its_neighbours_alone(folder):
    before = clean(Model.load(folder), rows("good", "a bad film"))
    tensors, _ = checkpoints.read_tensors(path := folder / "encoder" / "model.safetensors")
    vocabulary = json.loads((folder / "encoder" / "tokenizer.json").read_bytes())["model"]["vocab"]
    tensors["embeddings.word_embeddings.weight"][vocabulary["dull"]] = np.finfo(np.float32).max
    checkpoints.write_tensors(path, tensors)
    model, data = Model.load(folder), rows("dull", "good", "a bad film", "dull")
    (batch,) = model._encoder.encode([model._encoder.prepare(("dull",))], model._layers)
    assert batch.usable.tolist() == [False]
    np.testing.assert_array_equal(clean(model, data)[1:3], before)
    np.testing.assert_allclose(np.linalg.norm(model.release(data).sample.z, axis=-1), 1, atol=1e-5)


def with_mechanism(folder, **settings):
    edit_json(folder / "nvdp.json", mechanism={"slots": 1, "dim": 3, **settings})
    return Model.load(folder)


@pytest.mark.parametrize("text", ["a good plot", ""])
def test_the_noise_drawn_is_the_noise_recorded(folder, text):
    """An edited folder changes both, and an unusable row gets the same noise as any other."""
    edit_json(folder / "privacy.json", epsilon=0.01)
    model = with_mechanism(folder, name="cap", epsilon=1.0)
    release = model.release(rows(text) * 4000)
    assert release.privacy.epsilon == 1
    # On the 2-sphere a cosine is uniform, so its two ends show the two densities.
    cosine = np.asarray(release.sample.z[:, 0]) @ (clean(model, rows(text))[0, 0] if text else [1, 0, 0])
    assert math.log((cosine > 0.5).sum() / (cosine < -0.5).sum()) == pytest.approx(1, abs=0.35)

    box = {"mean_norm": 1.5, "std": [2.0, 2.0], "alpha": None, "delta": 1e-3, "epsilon": 0.01}
    model = with_mechanism(folder, name="gaussian", **box)
    release = model.release(rows(text) * 4000)
    mean = clean(model, rows(text))
    assert np.linalg.norm(mean) <= 1.5 + 1e-5
    assert stats.kstest((np.asarray(release.sample.z) - mean).ravel() / 2, "norm").pvalue > 1e-9
    shift = 2 * 1.5 / 2

    def delta(epsilon):
        above, below = stats.norm.cdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
        return above - math.exp(epsilon) * below

    assert release.privacy.epsilon == pytest.approx(optimize.brentq(lambda e: delta(e) - 1e-3, 0, 20))
    assert (release.privacy.delta, release.privacy.mechanism["name"]) == (1e-3, "gaussian")


def test_noise_is_fresh_unless_seeded_and_a_seed_voids_the_guarantee(model):
    data = rows("good") * 3
    secret = np.concatenate([model.release(data).sample.z for _ in range(2)])
    seeded = [model.release(data, insecure_seed=0) for _ in range(2)]
    assert len(np.unique(secret, axis=0)) == 6
    np.testing.assert_array_equal(seeded[0].sample.z, seeded[1].sample.z)
    assert not seeded[0].privacy.private
    assert not model.release(data, no_privacy=True).privacy.private


def test_the_operator_hears_of_gaps_copies_and_cut_rows(model, capsys):
    model.release(rows("good", "bad"))
    assert "Warning" not in capsys.readouterr().err
    model.release(rows("good", "", "good", None, "good", "a " * 30))
    err = capsys.readouterr().err
    assert "2 of 6 rows have no usable text" in err
    assert "(counting from 0: 1, 3)" in err
    assert "2 of 6 rows are exact copies" in err
    assert "1 of 6 rows were cut" in err


def test_a_model_without_a_guarantee_releases_only_when_told_to(folder):
    unbounded = {"name": "gaussian", "mean_norm": 1, "std": [1, math.inf], "alpha": None, "delta": 1e-5}
    for settings in ({"name": "none"}, unbounded):
        with pytest.raises(ValueError, match="pass --no-privacy"):
            with_mechanism(folder, **settings).release(rows("good"))


def test_evaluation_scores_real_releases(folder, capsys):
    data = [{"sentence": "a good plot", "label": label} for label in ["liked"] * 150 + ["odd"] * 50 + [""]]
    found = with_mechanism(folder, name="cap", epsilon=1e-3).evaluate(data, insecure_seed=0)
    assert (found.records, found.empirical, found.certified.private) == (200, None, False)
    # Nearly uniform noise leaves the receiver to guess; the unknown label is always wrong.
    assert 0.2 < found.score < 0.55
    assert found.score_std == pytest.approx(math.sqrt(150 / 4) / 200, rel=0.5)
    assert Model.load(folder).evaluate(data, no_privacy=True, draws=1)[1:3] == (0.75, None)
    err = capsys.readouterr().err
    assert "1 of 201 rows have no label" in err
    assert "50 of 201 rows have a label that the model does not know, such as 'odd'" in err


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nvdp.json", {"format_version": 3}, "nvdp.json has format version 3"),
        ("nvdp.json", {"mechanism": {"name": "cap", "slots": 1, "dim": 3}}, "damaged: it lacks 'epsilon'"),
        ("nvdp.json", {"mechanism": {"name": "new", "slots": 1, "dim": 3}}, "unknown mechanism 'new'"),
        ("nvdp.json", {"mechanism": {"name": "none", "slots": 1, "dim": 4}}, "sender.safetensors is damaged"),
        ("nvdp.json", {"mechanism": None}, "nvdp.json is damaged"),
        ("nvdp.json", {"text_columns": "sentence"}, r"Expected `array`, got `str` - at `\$.text_columns`"),
        ("nvdp.json", {"text_columns": []}, "damaged: it names no text_columns and no audio_column"),
        ("nvdp.json", {"encoder_layers": []}, "nvdp.json is damaged: .*encoder_layers"),
        ("nvdp.json", {"max_tokens": 0}, "nvdp.json is damaged: .*max_tokens"),
        ("nvdp.json", {"paired": "no"}, "nvdp.json is damaged: .*paired"),
        ("nvdp.json", {"mechanism": {"name": "vib"}}, "nvdp.json is damaged: it lacks 'outputs'"),
        ("nvdp.json", {"encoder_layers": [3]}, "no layer 3"),
        ("receiver/receiver.json", {"format_version": 3}, "receiver.json has format version 3"),
        ("receiver/receiver.json", {"model_id": "other"}, "model id is not that of"),
        ("receiver/receiver.json", {"task": "ranking"}, r"Invalid value 'ranking' - at `\$.task`"),
        ("receiver/receiver.json", {"dim": True}, "receiver.json is damaged: .*dim"),
        ("receiver/receiver.json", SCORES | {"scale": 0}, "receiver.json is damaged: scale must be"),
        ("receiver/receiver.json", SCORES | {"low": math.nan}, "receiver.json is damaged: the range"),
        ("receiver/receiver.json", {"labels": list("abc")}, "model.safetensors is damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused_by_name(folder, name, change, message):
    edit_json(folder / name, **change)
    with pytest.raises(ValueError, match=message):
        Model.load(folder)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"format_version": "3"}, "release has format version 3"),
        ({}, {"privacy": "{"}, "release is damaged"),
        ({}, {"privacy": '{"format_version": 2}'}, "record of .*release has format version 2"),
        ({}, {"privacy": "[]"}, "release is damaged: .*privacy"),
        ({}, {"labels": json.dumps(SCORES | {"epsilon": 0})}, "release is damaged: the label epsilon"),
        ({}, {"labels": json.dumps(SCORES | {"epsilon": 1})}, "release is damaged: it lacks 'labels'"),
        ({"z": np.zeros((8, 3))}, {}, "release is damaged"),
        ({"log_pi": np.zeros((7, 1))}, {}, "release is damaged"),
        ({"z": np.full((8, 1, 3), np.nan)}, {}, "not finite"),
        ({"z": np.zeros((8, 1, 4))}, {}, r"rows of shape \(1, 4\)"),
    ],
)
def test_a_damaged_or_newer_release_is_refused_by_name(tmp_path, tensors, metadata, message):
    whole = checkpoints.read_tensors(DATA / "release_v1_cap.safetensors")
    checkpoints.write_tensors(tmp_path / "release", whole[0] | tensors, whole[1] | metadata)
    with pytest.raises(ValueError, match=message):
        Receiver.load(DATA / "model_v1_cap").predict(Release.load(tmp_path / "release"))


@pytest.mark.parametrize("name", ["cap", "gaussian", "nvib"])
@pytest.mark.parametrize("epsilon", [0.1, 1.0, 8.0])
def test_each_mechanism_spends_its_epsilon_and_survives_storage(name, epsilon):
    mechanism = Mechanism.calibrate(name, epsilon, delta=1e-5, slots=None, dim=8)
    record = Mechanism.from_dict(json.loads(json.dumps(mechanism.to_dict()))).record()
    assert 0.999 * epsilon < record.epsilon <= epsilon
    assert (record.mechanism["name"], record.delta) == (name, 0 if name == "cap" else 1e-5)


def test_pooling_is_a_softmax_over_each_rows_own_tokens():
    random = np.random.default_rng(0)
    values, scores = random.normal(size=(6, 3)), 300 + random.normal(size=(6, 2))
    owner = np.array([0, 0, -1, 2, 2, 2])
    values[2] = scores[2] = np.nan
    found = jax.jit(pooling._pool, static_argnums=3)(values, scores, owner, 3)
    for row in (0, 2):
        weights = np.exp(scores[owner == row] - 300)
        np.testing.assert_allclose(found[row], (weights / weights.sum(0)).T @ values[owner == row], atol=1e-4)


@pytest.mark.parametrize(("counts", "weighted"), [((6, 4), [5, 5]), ((7, 3), [7, 3])])
def test_only_a_slight_imbalance_is_evened_out(counts, weighted):
    assert _tasks.class_weights(np.array(counts)) * counts == pytest.approx(weighted)
