"""What a receiver does with a release, on models that version 2 of the format wrote."""

import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nvdp_jax
from _dp_io import checkpoints
from nvdp_jax import Model, Receiver, Release
from nvdp_jax._cli import main
from nvdp_jax._estimators.response_decoding import Confusion
from nvdp_jax._training import certified_training

pytestmark = pytest.mark.usefixtures("_workplace")
TOPICS = ["bills", "bugs", "praise"]


def save(columns, path="rows.parquet"):
    pd.DataFrame(columns | {"vector": list(columns["vector"])}).to_parquet(path)
    return path


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_version_2_files_keep_their_meaning():
    model, release = Model.load("model_v2_tasks"), Release.load("release_v2_tasks.safetensors")
    assert (release.privacy.epsilon, release.shuffled, release.privacy.shuffled.delta) == (7, True, 1e-6)
    assert release.labels[:3].tolist() == [[2, 1], [0, 0], [2, 0]]
    assert model.receiver.predict(release)["topic"][:3] == ["bills", "praise", "praise"]
    assert nvdp_jax.count(release)["urgent"]["no"].estimate == pytest.approx(0.46717, abs=1e-4)
    by_vectors = nvdp_jax.count(dataclasses.replace(release, labels=None), model.receiver)
    assert by_vectors["urgent"]["no"] == pytest.approx((0.39555, 0.17952, 0.61159), abs=1e-4)

    projection = Model.load("model_v2_projection")
    clean = projection.release(np.eye(6)[:1], no_privacy=True).sample.z
    np.testing.assert_allclose(clean[0, 0], [-0.02288, -0.17087, 0.91409, 0.36706], atol=1e-4)
    assert projection.classify(3 * np.eye(6)[:3], receiver=Receiver.load("head_v2_clean")) == TOPICS


def test_several_tasks_come_from_one_release_at_one_epsilon(run_command, tickets):
    columns = tickets(2000, (0.7, 0.2, 0.1))
    released = run_command(
        main, "release", save(columns), "--model", "model_v2_tasks", "--out", "r", "--json"
    )
    assert released.json["privacy"]["epsilon"] == 3
    assert checkpoints.read_tensors(Path("r"))[1]["format_version"] == "1"
    run_command(main, "predict", "r", "--model", "model_v2_tasks/receiver", "--predictions", "p.csv")
    found = table("p.csv")
    assert [*found[0]] == [
        "row",
        "prediction_topic",
        "confidence_topic",
        "prediction_urgent",
        "confidence_urgent",
    ]
    scores = run_command(main, "evaluate", "rows.parquet", "--model", "model_v2_tasks", "--json").json[
        "metrics"
    ]
    for name in ("topic", "urgent"):
        accuracy = np.mean([row[f"prediction_{name}"] for row in found] == columns[name])
        assert 0.75 < accuracy == pytest.approx(scores[f"accuracy_{name}"], abs=0.05)
    assert (
        "Accuracy of urgent" in run_command(main, "evaluate", "rows.parquet", "--model", "model_v2_tasks").out
    )

    receiver = Receiver.load("model_v2_tasks").tasks["urgent"]
    assert receiver.predict(Release.load("r")) == [row["prediction_urgent"] for row in found]
    counted = run_command(main, "count", "r", "--model", "model_v2_tasks", "--json").json
    assert counted["tasks"]["topic"]["shares"]["bills"]["estimate"] == pytest.approx(0.7, abs=0.08)


def test_a_count_undoes_the_noise_of_a_persons_smaller_share(tickets):
    columns, model = tickets(9000, (0.8, 0.15, 0.05)), Model.load("model_v2_tasks")
    release = model.release(
        columns | {"who": np.arange(9000) // 3}, group_by="who", max_rows=3, insecure_seed=0
    )
    assert model.receiver.predict(release)["topic"].count("bills") < 0.5 * 9000
    share = nvdp_jax.count(release, model.receiver)["topic"]["bills"]
    assert 0.65 < share.low < 0.8 < share.high


def test_a_head_for_several_tasks_is_learned_from_randomised_labels(tickets):
    columns, model = tickets(2000), Model.load("model_v2_tasks")
    release = model.release(columns, label_epsilon=4, insecure_seed=0)
    assert min(model.evaluate(columns, receiver=nvdp_jax.fit(release), draws=1).metrics.values()) > 0.7
    one = model.release(columns, label_epsilon=4, label_column="urgent")
    assert (one.labels.shape, one.privacy.epsilon, [*nvdp_jax.count(one)]) == ((2000,), 7, ["no", "yes"])


def test_without_noise_a_commoner_class_does_not_overrule_the_answer(tickets):
    columns, model = tickets(300), Model.load("model_v2_tasks")
    confusions = [Confusion(np.diag(sizes)) for sizes in ([9800, 100, 100], [9900, 100])]
    skewed = certified_training.response_receiver(
        model._sender.network.mechanism.limits,
        model.receiver._task,
        confusions,
        [confusion.counts.sum(axis=0) for confusion in confusions],
    )
    model = dataclasses.replace(model, model_id=skewed.model_id, _receiver=skewed)
    assert set(skewed.predict(model.release(columns))["topic"]) == {"bills"}
    assert np.mean(model.classify(columns)["topic"] == columns["topic"]) > 0.9
    assert np.mean(model.classify(columns, receiver=skewed.tasks["urgent"]) == columns["urgent"]) > 0.9
    assert model.evaluate(columns, no_privacy=True, draws=1).score > 0.9


def test_a_head_learned_from_others_rows_classifies_clean_ones(run_command, tickets):
    theirs, ours = tickets(4000, (0.5, 0.3, 0.2)), tickets(300, seed=2)
    ours["vector"][1] = np.nan
    labels = ["--label-epsilon", 2, "--label-column", "topic", *(x for t in TOPICS for x in ("--class", t))]
    model = ["--model", "model_v2_projection"]
    released = run_command(
        main, "release", save(theirs), *model, *labels, "--shuffle", "--out", "r", "--json"
    )
    assert released.json["privacy"]["epsilon"] == 6
    shares = run_command(main, "count", "r", *model, "--json").json["shares"]
    assert [shares[topic]["estimate"] for topic in TOPICS] == pytest.approx([0.5, 0.3, 0.2], abs=0.05)
    assert "95% interval" in run_command(main, "count", "r").out

    assert run_command(main, "fit", "r", "--clean-inputs", "--out", "head").status == 0
    np.save("ours.npy", ours["vector"])
    run_command(main, "classify", "ours.npy", *model, "--receiver", "head", "--predictions", "p.csv")
    found = table("p.csv")
    assert found[1] == {"row": "1", "prediction": "", "confidence": ""}
    assert np.mean([row["prediction"] for row in found] == ours["topic"]) > 0.9
    misused = run_command(main, "predict", "r", "--model", "head", "--predictions", "q.csv")
    assert "for clean inputs" in misused.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit release_v2_tasks.safetensors --labels reviews.csv --out new", "is shuffled"),
        ("count release_v1_cap.safetensors --model model_v1_cap", "no measure of how"),
        ("count release_v1_scores.safetensors --model model_v1_scores", "predicts scores"),
        ("count release_v1_cap.safetensors", "no classes to count"),
        ("count release_v2_tasks.safetensors --model model_v1_cap", "another model"),
        ("release ragged.jsonl --model model_v2_tasks --out new", "differ in length"),
        ("release narrow.jsonl --model model_v2_tasks --out new", "vectors of 2 values, but the model"),
        ("release narrow.jsonl --model model_v2_tasks --text-column vector --out new", "reads vectors"),
        ("release narrow.jsonl --model model_v2_projection --label-epsilon 1 --out new", "give --class"),
        ("release narrow.jsonl --model model_v2_projection --class a --out new", "needs --label-epsilon"),
        ("release narrow.jsonl --model model_v2_tasks --group-by vector --out new", "an id must be public"),
        ("release narrow.jsonl --model model_v2_tasks --shuffle-delta 0.1 --out new", "needs --shuffle"),
        ("classify reviews.csv --model model_v1_paper --predictions new", "no clean vectors"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(run_command, command, message):
    Path("ragged.jsonl").write_text("".join(json.dumps({"vector": [1] * n}) + "\n" for n in (6, 5)))
    Path("narrow.jsonl").write_text('{"vector": [1, 2]}')
    outcome = run_command(main, *command.split())
    assert (outcome.status, outcome.err.count("Error:"), Path("new").exists()) == (2, 1, False)
    assert message in outcome.err


@pytest.mark.parametrize("name", ["tasks", "projection"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_a_bad_vector_keeps_its_slot_and_changes_no_other_row(tickets, name, bad):
    model, vectors = Model.load(f"model_v2_{name}"), tickets(300)["vector"]
    before = np.asarray(model.release(vectors, insecure_seed=0).sample.z)
    vectors[7] = bad
    after = np.asarray(model.release(vectors, insecure_seed=0).sample.z)
    assert np.isfinite(after).all()
    np.testing.assert_array_equal(np.delete(after, 7, axis=0), np.delete(before, 7, axis=0))


def test_texts_and_pairs_may_come_as_plain_lists():
    texts, single, paired = (
        ["a fine film", None, "poor"],
        Model.load("model_v1_cap"),
        Model.load("model_v1_scores"),
    )
    as_rows = single.release([{"sentence": text} for text in texts], no_privacy=True)
    np.testing.assert_array_equal(single.release(texts, no_privacy=True).sample.z, as_rows.sample.z)
    assert paired.classify([("the 0", "poor")]) == paired.classify(
        [{"sentence1": "the 0", "sentence2": "poor"}]
    )
    assert single.classify(pd.Series(texts))[1] is None
