import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nvdp_jax
from _dp_io import checkpoints
from nvdp_jax._cli import main
from nvdp_jax.encoders._encoder import Encoder

pytestmark = pytest.mark.usefixtures("_workplace")

TRAIN = ["train", "reviews.csv", "--encoder", "bert", "--out", "new"]
PRIVATE = [*TRAIN, "--release-epsilon", "8"]
RELEASE = ["release", "reviews.csv", "--model", "model_v1_cap", "--out", "new"]
PREDICT = ["predict", "release_v1_cap.safetensors", "--model", "model_v1_cap", "--predictions", "new"]
PAPER = [*TRAIN, "--mechanism", "paper"]
FIT = ["fit", "release_v1_cap.safetensors", "--out", "new"]
EVALUATE = ["evaluate", "reviews.csv", "--model", "model_v1_cap"]


def write_reviews(name, digits):
    """The class is set by one word. The digit around it differs between training and testing."""
    words = {"great": "Liked", "good": "Liked", "dull": "NA", "poor": "NA", "plot": "=other"}
    rows = [(f"the {digit} is {word}", label) for digit in digits for word, label in words.items()]
    Path(name).write_text("".join(f"{text}\t{label}\n" for text, label in [("sentence", "label"), *rows]))
    return [label for _, label in rows]


@pytest.mark.parametrize(("mechanism", "epsilon"), [("cap", 20), ("gaussian", 60), ("nvib", 150)])
def test_a_receiver_classifies_unseen_texts_from_the_release_alone(run_command, mechanism, epsilon):
    write_reviews("train.tsv", "0123456")
    labels = write_reviews("test.tsv", "789")
    options = ["--release-epsilon", epsilon, "--mechanism", mechanism, "--insecure-seed", 0]
    trained = run_command(main, "train", "train.tsv", "--encoder", "bert", "--out", "made", *options)
    assert "NOT PRIVATE" in trained.out
    assert json.loads(Path("made/privacy.json").read_bytes())["private"] is False
    shutil.rmtree("bert")
    Path("made").rename("moved")

    scored = run_command(main, "evaluate", "test.tsv", "--model", "moved", "--json").json
    assert (scored["metric"], scored["records"]) == ("accuracy", 15)
    assert scored["score"] > 0.8
    assert 0.999 * epsilon < scored["certified"]["epsilon"] <= epsilon
    assert scored["certified"]["delta"] == (0 if mechanism == "cap" else 1e-5)
    if mechanism == "cap":
        assert scored["empirical"] is None
    else:
        assert scored["empirical"].keys() == {
            "order",
            "max_divergence",
            "bayesian_epsilon",
            "infinite_pairs",
            "pairs",
        }
        assert 0 < scored["empirical"]["max_divergence"] < epsilon

    released = run_command(
        main, "release", "test.tsv", "--model", "moved", "--out", "z", "--insecure-seed", 0
    )
    assert "NOT PRIVATE" in released.out
    Path("moved/receiver").rename("theirs")
    shutil.rmtree("moved")
    predicted = run_command(main, "predict", "z", "--model", "theirs", "--predictions", "p.csv", "--json")
    assert predicted.json == {"predictions": "p.csv", "records": 15}
    header, *rows = csv.reader(Path("p.csv").read_text().splitlines())
    assert header == ["row", "prediction", "confidence"]
    assert [row[0] for row in rows] == [str(index) for index in range(15)]
    spelled = [label.replace("=", "'=") for label in labels]
    assert np.mean([row[1] == label for row, label in zip(rows, spelled, strict=True)]) > 0.8


def test_training_says_what_is_unprotected_and_stores_no_trace_of_its_inputs(run_command, tmp_path):
    write_reviews("secret-name.tsv", "0123456")
    with Path("secret-name.tsv").open("a") as file:
        file.write("\tLiked\nunlabelled\t\n")
    config = Path("bert/config.json")
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"_name_or_path": "/home/secret-name"}))
    options = ["--encoder", Path("bert").resolve(), "--release-epsilon", 20, "--epochs", 1, "--json"]
    outcome = run_command(main, "train", Path("secret-name.tsv").resolve(), "--out", "a", *options)
    assert "the training rows are not protected" in outcome.err
    assert "2 of 37 rows have no usable text or no label" in outcome.err
    assert "Training" in outcome.err
    record = json.loads(Path("a/privacy.json").read_bytes())
    assert outcome.json == {"out": "a", "records": 37, "privacy": record, "choice": outcome.json["choice"]}
    assert "too few rows to compare" in outcome.json["choice"]
    assert (record["private"], record["epsilon"], record["delta"]) == (True, 20, 0)
    assert "weights" in record["not_covered"][0]
    assert "rows used in training" in record["not_covered"][1]

    # Other rows, read from another path, leave every JSON file the same but for the random id.
    write_reviews("other.tsv", "3456789")
    run_command(main, "train", "other.tsv", "--out", "b", *options)
    ids = {name: nvdp_jax.Receiver.load(name).model_id for name in "ab"}
    for path in (path for path in Path("a").rglob("*") if path.is_file()):
        assert b"secret-name" not in path.read_bytes()
        assert str(tmp_path).encode() not in path.read_bytes()
        if path.suffix == ".json":
            assert path.read_text().replace(ids["a"], ids["b"]) == Path("b", *path.parts[1:]).read_text()


def test_a_seed_repeats_the_weights_but_not_the_model_id(run_command):
    write_reviews("train.tsv", "0123456")
    for name in "ab":
        model = nvdp_jax.train("train.tsv", encoder="bert", release_epsilon=20, epochs=2, insecure_seed=3)
        model.save(name)
    np.testing.assert_equal(*(checkpoints.read_tensors(Path(name, "sender.safetensors")) for name in "ab"))
    run_command(main, "release", "reviews.csv", "--model", "a", "--out", "z")
    outcome = run_command(main, "predict", "z", "--model", "b", "--predictions", "p.csv")
    assert outcome.status == 2
    assert "made by another model" in outcome.err


def test_pairs_without_privacy(run_command):
    """The same two words in the other order have the other label."""
    pairs = [{"a": "good", "b": "bad", "y": True}, {"a": "bad", "b": "good", "y": False}] * 2
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    options = ["--text-column", "a", "--text-column", "b", "--label-column", "y", "--epochs", 50, "--json"]
    trained = run_command(
        main, "train", "pairs.jsonl", "--encoder", "bert", "--out", "m", "--no-privacy", *options
    )
    assert (trained.json["privacy"]["private"], trained.json["privacy"]["epsilon"]) == (False, None)
    scored = run_command(main, "evaluate", "pairs.jsonl", "--model", "m", "--json").json
    assert (scored["score"], scored["certified"]["epsilon"]) == (1, None)
    release = ["release", "pairs.jsonl", "--model", "m", "--out", "z"]
    assert "pass --no-privacy" in run_command(main, *release).err
    assert "NOT PRIVATE" in run_command(main, *release, "--no-privacy").out
    assert nvdp_jax.Receiver.load("m").predict(nvdp_jax.Release.load("z")) == ["true", "false"] * 2


def test_release_needs_no_labels_and_prints_the_record_it_stores(run_command):
    Path("new.csv").write_text("body\ngood\n\nbad\n")
    outcome = run_command(main, "release", "new.csv", *RELEASE[2:], "--text-column", "body", "--json")
    tensors, metadata = checkpoints.read_tensors(Path("new"))
    assert outcome.json == {"out": "new", "records": 3, "privacy": json.loads(metadata["privacy"])}
    assert (tensors["z"].shape, outcome.json["privacy"]["epsilon"]) == ((3, 1, 3), 30)


def test_certified_and_empirical_figures_are_printed_apart(run_command):
    _, certified, empirical = run_command(main, *EVALUATE, "--model", "model_v1_nvib").out.splitlines()
    assert certified == "Certified: epsilon 30, delta 1e-05, per row."
    assert empirical.startswith("Empirical, for these rows only")
    for flag in ("--no-privacy", "--insecure-seed=1"):
        out = run_command(main, *EVALUATE, flag).out
        assert "NOT PRIVATE" in out
        assert "Certified" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (TRAIN, "give either --release-epsilon or"),
        ([*PRIVATE, "--no-privacy"], "give either --release-epsilon or"),
        ([*TRAIN, "--release-epsilon", "0"], "release epsilon must be greater than 0"),
        ([*TRAIN, "--release-epsilon", "inf"], "release epsilon must be a finite number"),
        ([*TRAIN, "--release-epsilon", "1e6"], "epsilon"),
        ([*PRIVATE, "--mechanism", "gaussian", "--delta", "0"], "delta must lie strictly between"),
        ([*PRIVATE, "--delta", "2"], "delta must lie strictly between"),
        ([*PRIVATE, "--mechanism", "laplace"], "one of response, cap, gaussian, nvib"),
        ([*PAPER, "--no-clipping", "--release-epsilon", "8"], "--release-epsilon does not go with"),
        (PAPER, "needs --mean-norm, or --skip-rule mean, or --no-clipping"),
        ([*PAPER, "--mean-norm", "3"], "needs --alpha-max"),
        ([*PAPER, "--no-clipping", "--alpha-min", "0.1"], "--alpha-min sets a clipping rule"),
        ([*PAPER, "--mean-norm", "3", "--alpha-max", "1", "--alpha-min", "2"], "low <= high"),
        ([*PAPER, "--skip-rule", "sigma"], "one of mean, std, alpha"),
        ([*PAPER, "--no-clipping", "--freeze", "--fine-tune"], "--fine-tune does not go with --freeze"),
        ([*PRIVATE, "--mean-norm", "3"], "--mean-norm does not go with --mechanism cap"),
        ([*PRIVATE, "--learning-rate", "0.1"], "--learning-rate does not go with a frozen encoder"),
        ([*PRIVATE, "--task-agnostic", "--fine-tune"], "--fine-tune does not go with --task-agnostic"),
        ([*PRIVATE, "--task", "ranking"], "task must be classification or regression"),
        ([*PRIVATE, "--task", "regression"], "regression needs different numbers"),
        ([*PRIVATE, "--audio-column", "sentence"], "this encoder reads text"),
        ([*PRIVATE, "--encoder", "wav2vec2"], "Name one with --audio-column"),
        ([*PRIVATE, "--max-tokens", "1"], "max_tokens"),
        (["train", "tfds:glue", *PRIVATE[2:]], "should name a set and a split"),
        ([*RELEASE, "--label-epsilon", "0"], "label epsilon must be greater than 0"),
        ([*RELEASE, "--label-column", "label"], "--label-column needs --label-epsilon"),
        ([*RELEASE, "--label-epsilon", "1", "--label-column", "y"], "has no column 'y'"),
        (FIT, "the release has no labels"),
        ([*FIT, "--task", "regression"], "describe --labels"),
        ([*EVALUATE, "--receiver", "model_v1_nvib"], "made by another model"),
        ([*PRIVATE, "--dim", "1"], "dim must be"),
        ([*PRIVATE, "--slots", "0"], "slots must be"),
        ([*PRIVATE, "--epochs", "0"], "epochs must be"),
        ([*PRIVATE, "--text-column", "body"], "its columns are 'sentence', 'label'"),
        ([*PRIVATE, *["--text-column", "sentence"] * 3], "or two for pairs"),
        ([*PRIVATE, "--label-column", "stars"], "Name one with --label-column"),
        ([*PRIVATE, "--label-column", "sentence"], "looks like ids"),
        ([*PRIVATE, "--encoder", "./no/such/folder"], "./no/such/folder"),
        ([*PRIVATE, "--out", "bert"], "bert already exists"),
        (["train", "lost.csv", *PRIVATE[2:]], "lost.csv does not exist"),
        ([*RELEASE, "--out", "reviews.csv"], "reviews.csv already exists"),
        ([*RELEASE, "--model", "lost"], "model lost does not exist"),
        ([*RELEASE, "--model", "model_v1_cap/receiver"], "give the whole folder"),
        ([*RELEASE, *["--text-column", "sentence"] * 2], "trained on the columns ['sentence']"),
        ([*RELEASE, "--insecure-seed", "-1"], "insecure_seed must be"),
        ([*PREDICT, "--predictions", "reviews.csv"], "reviews.csv already exists"),
        ([*PREDICT, "--model", "model_v1_nvib"], "made by another model"),
        ([*PREDICT, "--model", "bert"], "bert has no receiver.json"),
        (["predict", "reviews.csv", *PREDICT[2:]], "reviews.csv is not a whole safetensors file"),
        (["predict", "bert/model.safetensors", *PREDICT[2:]], "is not a release"),
        ([*EVALUATE, "--label-column", "sentence"], "holds none of the labels ['disliked', 'liked']"),
        ([*EVALUATE, "--draws", "0"], "draws must be"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(run_command, monkeypatch, arguments, message):
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("the slow work started"))
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    outcome = run_command(main, *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    (line,) = outcome.err.splitlines()
    assert message in line
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before
