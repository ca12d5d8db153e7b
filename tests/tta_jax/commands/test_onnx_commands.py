import csv
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from scipy.special import expit
from sklearn import metrics

import tta_jax
from tta_jax._cli import main
from tta_jax._commands import earlier_runs

CNN = """(float[N, 3, 6, 6] x) => (float[N, 3] z) {
    a = Conv(x, w, b) h = Relu(a) p = GlobalAveragePool(h) f = Flatten(p) z = Gemm(f, v, c)
}"""
PIXELS = ("--mean", 0.5, "--std", 0.2)


@pytest.fixture
def bare(onnx_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return onnx_model(CNN, "source/cnn.onnx", w=(4, 3, 3, 3), b=4, v=(4, 3), c=3)


@pytest.fixture
def adapt(run_command, photos):
    def run(model, out, *options):
        return run_command(
            main, "adapt", photos, "--model", model, "--out", out, "--epsilon", 2, "--no-verdict", *options
        )

    return run


def weights(path):
    return {tensor.name: tensor.raw_data for tensor in onnx.load(path).graph.initializer}


def served(path, photos):
    images = [np.asarray(Image.open(photo).resize((6, 6), Image.BILINEAR)) for photo in photos]
    batch = ((np.array(images) / 255 - 0.5) / 0.2).transpose(0, 3, 1, 2).astype(np.float32)
    return onnxruntime.InferenceSession(path).run(None, {"x": batch})[0]


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def test_a_file_goes_in_and_comes_out_and_counts_however_it_is_named(
    adapt, run_command, bare, photos, tmp_path
):
    (bare.parent / "config.json").write_text('{"patients": "/clinic"}')  # an application's, not a model's
    assert adapt(bare, "first", *PIXELS).status == 0
    saved = {path.name for path in (tmp_path / "first").iterdir()}
    assert saved == {"model.onnx", "config.json", "preprocessor_config.json", "privacy.json"}
    assert {name for name, value in weights(bare).items() if weights("first/model.onnx")[name] != value} == {
        "w",
        "b",
    }
    run_command(main, "predict", photos, "--model", "first", "--predictions", "first.csv")
    logits = served("first/model.onnx", [photos / row["path"] for row in rows("first.csv")])
    assert [int(row["class_index"]) for row in rows("first.csv")] == logits.argmax(axis=1).tolist()

    embedded = {entry.key: json.loads(entry.value) for entry in onnx.load("first/model.onnx").metadata_props}
    assert embedded == {"dp_jax.privacy": json.loads((tmp_path / "first" / "privacy.json").read_text())}
    assert "clinic" not in (tmp_path / "first" / "config.json").read_text()

    def runs_counted(model, out, *options):
        return len(adapt(model, out, "--json", *options).json["privacy"]["chain"])

    (tmp_path / "current.onnx").symlink_to("first/model.onnx")
    assert runs_counted("current.onnx", "second") == 2
    assert "must stay apart" in adapt("first/model.onnx", "third", "--predictions", "first/online.csv").err
    shutil.copy("second/model.onnx", "first")  # deployed over the earlier one, whose privacy.json stays
    assert runs_counted("first", "third") == 3
    assert runs_counted(shutil.copy("third/model.onnx", "alone.onnx"), "fourth", *PIXELS) == 4
    loaded = tta_jax.load_classifier("first")
    loaded.save(loaded.params, "from python")
    assert "leaves out what that cost" in adapt("from python", "fifth").err


def test_a_file_is_found_with_its_data_and_record_through_links_and_the_hubs_layouts(bare, golden, tmp_path):
    (snapshot := tmp_path / "models--a--b" / "snapshots" / "0").mkdir(parents=True)
    (snapshot / "onnx").mkdir(), (blobs := snapshot.parents[1] / "blobs").mkdir()
    onnx.save(onnx.load(bare), blobs / "model", save_as_external_data=True, location="data", size_threshold=0)
    for name, blob in {"model.onnx": "model", "data": "data"}.items():
        (snapshot / "onnx" / name).symlink_to(f"../../../blobs/{blob}")
    (snapshot / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    shutil.copy(golden.parent / "adapted_v1" / "privacy.json", snapshot)
    (tmp_path / "current.onnx").symlink_to(snapshot / "onnx" / "model.onnx")
    classifier = tta_jax.load_classifier("current.onnx")
    assert classifier.labels == ("a", "b", "c")
    assert earlier_runs.read(classifier, "image").private
    with pytest.raises(ValueError, match=r"onnx/model\.onnx, give that file"):
        tta_jax.load_classifier(snapshot)


def test_mistakes_are_refused_before_anything_is_charged(adapt, bare, onnx_model, shallow_vit, tmp_path):
    unsupported = onnx_model(CNN.replace("Relu", "Det"), w=(4, 3, 3, 3), b=4, v=(4, 3), c=3)
    mistakes = {
        "give --mean and --std": (bare,),
        "not supported: Det": (unsupported, *PIXELS),
        "'bn*' matches no parameter": (bare, *PIXELS, "--trainable", "bn*"),
        "takes the default method or --method tent": (bare, *PIXELS, "--multi-label", "--method", "sar"),
        "only for an ONNX file": (shallow_vit, *PIXELS),
        "bfloat16 freezes": (shallow_vit, "--trainable", "*/kernel", "--precision", "bfloat16"),
        "missing.onnx does not exist": ("missing.onnx",),
    }
    for message, (model, *options) in mistakes.items():
        outcome = adapt(model, "out", "--ledger", "book", "--budget", 9, *options)
        assert (outcome.status, outcome.err.count("Error: ")) == (2, 1)
        assert message in outcome.err
    assert not (tmp_path / "out").exists()
    assert not (tmp_path / "book").exists()


def test_inspect_lists_what_is_adapted_and_trainable_changes_it(adapt, run_command, bare):
    def listed(*options):
        found = run_command(main, "inspect", "--model", bare, "--json", *options).json
        assert (found["input_shape"], found["labels"]) == ([6, 6, 3], ["0", "1", "2"])
        return [parameter["name"] for parameter in found["parameters"] if parameter["adapted"]]

    assert listed() == ["w/scale", "w/shift", "c"]
    assert listed("--trainable", "v", "--trainable", "*/sh*") == ["w/shift", "v", "c"]
    assert "\n  v [4, 3]\n* c [3]" in run_command(main, "inspect", "--model", bare, "--all").out
    assert adapt(bare, "out", *PIXELS, "--trainable", "v").status == 0
    assert {name for name, value in weights(bare).items() if weights("out/model.onnx")[name] != value} == {
        "v"
    }


def test_a_multi_label_model_is_adapted_and_scored_label_by_label(adapt, run_command, bare, tmp_path):
    (tmp_path / "labels.txt").write_text("mass\n=edema\nhernia\n")
    assert adapt(bare, "out", *PIXELS, "--labels", "labels.txt", "--multi-label").status == 0
    assert (
        json.loads((tmp_path / "out" / "config.json").read_text())["problem_type"]
        == "multi_label_classification"
    )

    sets = {"mass": [1, 0, 0], "hernia+mass": [1, 0, 1], "No Finding": [0, 0, 0], "=edema|2": [0, 1, 1]}
    rng = np.random.default_rng(0)
    for index in range(24):
        (path := tmp_path / "scans" / [*sets][index % 4] / f"{index}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (6, 6), tuple(rng.integers(60, 200, 3))).save(path)
    paths = sorted((tmp_path / "scans").rglob("*.png"))
    scores, truth = (
        expit(served("out/model.onnx", paths)),
        np.array([sets[path.parent.name] for path in paths]),
    )

    run_command(main, "predict", "scans", "--model", "out", "--predictions", "scans.csv")
    table, names = rows("scans.csv"), np.array(["mass", "=edema", "hernia"])
    np.testing.assert_allclose(
        [[float(row[f"score_{name}"]) for name in names] for row in table], scores, atol=1e-5
    )
    assert [row["labels"].lstrip("'") for row in table] == [
        "+".join(names[row > 0.5]) or "none" for row in scores
    ]
    assert len(tta_jax.predict_folder("scans", model="out")[0]) == 4

    found = run_command(main, "evaluate", "scans", "--model", "out", "--json").json
    assert found["score"] == metrics.accuracy_score(truth, scores > 0.5)
    balanced = [metrics.balanced_accuracy_score(*pair) for pair in zip(truth.T, scores.T > 0.5, strict=True)]
    assert found["balanced_accuracy"] == pytest.approx(np.mean(balanced))
    for name, column, score in zip(names, truth.T, scores.T.round(6), strict=True):
        assert found["classes"][name]["recall"] == metrics.recall_score(column, score > 0.5)
        assert found["classes"][name]["auc"] == pytest.approx(metrics.roc_auc_score(column, score), abs=0.01)
