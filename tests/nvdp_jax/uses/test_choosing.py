"""The default for classes, with and without private training, and the preview."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dp_jax
import nvdp_jax
from nvdp_jax._cli import main
from nvdp_jax._training import dp_sgd, frozen_encoder
from nvdp_jax._training.dp_sgd_examples import PrivateExamples

pytestmark = pytest.mark.usefixtures("_workplace")


def test_the_default_is_no_worse_than_randomised_response_and_says_what_it_took(run_command, tickets):
    columns, scored = tickets(640), tickets(2000, seed=2)
    pd.DataFrame({"embedding": list(columns["vector"]), "label": columns["topic"]}).to_parquet("a.parquet")
    trained = run_command(
        main, "train", "a.parquet", "--release-epsilon", 1, "--out", "m", "--insecure-seed", 0
    )
    assert "Chose randomised response" in trained.out
    model = nvdp_jax.Model.load("m")
    assert (model.privacy.mechanism["name"], model.privacy.epsilon, model.privacy.delta) == ("response", 1, 0)
    assert model.release(scored["vector"][:5]).sample.z.shape == (5, 1, 8)
    clean, kept = (
        model.evaluate(scored["vector"], labels=scored["topic"], no_privacy=True).score,
        math.e / (math.e + 2),
    )
    assert clean > 0.93
    found = model.evaluate(scored["vector"], labels=scored["topic"], draws=60, insecure_seed=0).score
    assert found == pytest.approx(kept * clean + (1 - kept) * (1 - clean) / 2, abs=0.005)


def test_the_cap_is_taken_where_it_wins_and_held_out_rows_are_not_trained_on(monkeypatch):
    labels = np.repeat(np.arange(40), [500, 462, *[1] * 38])
    vectors = np.random.default_rng(0).normal(size=(1000, 6)) + 5 * np.eye(40, 6)[labels]
    fit, sizes = frozen_encoder.fit, []
    monkeypatch.setattr(
        frozen_encoder, "fit", lambda o, rows, *a, **k: sizes.append(len(rows)) or fit(o, rows, *a, **k)
    )
    model = nvdp_jax.train(vectors, labels=labels, release_epsilon=2, insecure_seed=0)
    assert model.choice.startswith("Chose the cap")
    assert model.evaluate(vectors, labels=labels, insecure_seed=0).score > 0.65  # response gives 0.55
    assert 800 <= sizes[0] == sizes[1] < 820


def test_private_training_chooses_without_the_rows_and_pays_for_its_confusions(monkeypatch, tickets):
    columns, scored = tickets(2000, (0.9, 0.05, 0.05)), tickets(3000, (0.5, 0.4, 0.1), seed=2)
    drawn, batches = [], dp_jax.Plan.batches

    def counted(plan, *arguments, **options):
        for batch in batches(plan, *arguments, **options):
            drawn.append(batch)
            yield batch

    monkeypatch.setattr(dp_jax.Plan, "batches", counted)
    classes = [f"{name}={label}" for name in ("topic", "urgent") for label in set(columns[name])]
    options = {"release_epsilon": 1, "train_epsilon": 8, "epochs": 15, "insecure_seed": 0}
    model = nvdp_jax.train(columns, label_column=["topic", "urgent"], classes=classes, **options)
    assert "without reading the rows" in model.choice
    assert len(drawn) == model.privacy.training.mechanism["steps"] == 120
    assert set(model.receiver.predict(model.release(scored))["topic"]) == {
        "bills"
    }  # it has learned the prior
    share = nvdp_jax.count(model.release(scored, no_privacy=True), model.receiver)["topic"]["bugs"]
    assert share.low < 0.4 < share.high < share.low + 0.5

    # With too few steps to spare any, the receiver takes nothing at all from the rows.
    short = nvdp_jax.train(
        columns, label_column=["topic", "urgent"], classes=classes, **options | {"epochs": 2}
    )
    assert set(short.receiver.predict(short.release(scored))["topic"]) == {"bills", "bugs", "praise"}


def test_private_confusions_have_the_plans_noise_even_where_no_row_counts():
    sender = nvdp_jax.Model.load("model_v2_tasks")._sender
    rows = PrivateExamples(np.ones((80, 1, 6), np.float32), np.zeros((80, 7), np.float32), np.ones(80, bool))
    plan = dp_sgd.plan(80, epsilon=8, delta=1e-6, epochs=5, seed=0)
    topic, _ = dp_sgd._confusions(plan, iter(plan.batches(rows)), sender.network, sender.variables)
    assert 0.3 * topic.noise < topic.counts.max() < 4 * topic.noise


def test_the_preview_reads_the_rows_once_and_writes_only_its_plot(run_command, monkeypatch, tickets):
    columns = tickets(800)
    pd.DataFrame({"vector": list(columns["vector"]), "label": columns["topic"]}).to_parquet("a.parquet")
    kind, passes = nvdp_jax.encoders._vectors.GivenVectors, []
    monkeypatch.setattr(kind, "encode", lambda *a, encode=kind.encode: passes.append(1) or encode(*a))
    before, arguments = set(Path().iterdir()), "--epsilon 8 --epsilon 1 --mechanism response --mechanism cap"
    found = run_command(main, "preview", "a.parquet", *arguments.split(), "--plot", "a.png", "--json").json
    assert (passes, set(Path().iterdir()) - before, found["epsilons"]) == ([1], {Path("a.png")}, [1, 8])
    (response_low, response_high), (cap_low, cap_high) = found["scores"].values()
    assert (
        found["guessing"]
        < cap_low
        < response_low
        < 0.6
        < 0.85
        < min(cap_high, response_high, found["no_noise"])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0.5, 1.5, 2.5, 0.1], "mechanism": "response"}, "every label must be a class"),
        ({"task_agnostic": True, "mechanism": "response"}, "needs classes"),
        ({"labels": [0, 1, 2, 0], "mechanism": "response", "dim": 2}, "each of the 3 classes"),
        ({"labels": [0, 1, 0]}, "differ in length"),
        ({"labels": [0, 1] * 2, "fine_tune": True}, "--fine-tune does not go with vectors"),
        (
            {"labels": [0, 1] * 2, "vector_column": "v", "encoder": "bert"},
            "--vector-column does not go with --encoder",
        ),
        ({}, "has no labels"),
    ],
)
def test_options_that_cannot_work_get_one_message(options, message):
    with pytest.raises(ValueError, match=message):
        nvdp_jax.train(np.eye(4), release_epsilon=1, **options)


def test_a_huge_training_vector_is_refused():
    with pytest.raises(ValueError, match=r"1 of the vectors .* 1e\+20"):
        nvdp_jax.train(np.diag([1, 2, 1e20, 1]), labels=[0, 1] * 2, release_epsilon=1)
