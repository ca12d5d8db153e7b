import dataclasses
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import accounting
import dp_jax
import nvdp_jax
from _dp_io.tables import reading
from nvdp_jax._cli import main
from nvdp_jax._columns.declared_tasks import declared_task
from nvdp_jax._training import dp_sgd, dp_sgd_examples
from nvdp_jax.encoders._load import load

pytestmark = pytest.mark.usefixtures("_workplace")
WORDS = {"poor": "bad", "dull": "bad", "good": "fine", "great": "fine"}
ROWS = [
    {"text": f"{word} {n % 10} {word}", "label": label} for n in range(100) for word, label in WORDS.items()
]
PRIVATE = {"encoder": "bert", "release_epsilon": 16, "train_epsilon": 8, "text_columns": ["text"]}
LABELLED = PRIVATE | {"label_column": "label"}


def write(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))


def test_version_1_files_of_private_training_keep_their_meaning():
    model, release = (
        nvdp_jax.Model.load("model_v1_private"),
        nvdp_jax.Release.load("release_v1_private.safetensors"),
    )
    assert model.privacy == release.privacy
    assert (release.privacy.epsilon, release.privacy.training.epsilon) == (30, 19.999976927364372)
    assert model.receiver.predict(release) == pytest.approx([1.4641, 2.3230, 3.4302, 4.3310], abs=1e-3)
    clean = model.release([{"sentence1": "the 0", "sentence2": "poor"}], no_privacy=True).sample.z
    np.testing.assert_allclose(clean[0, 0], [0.10569, 0.98896, -0.10382], atol=1e-4)


def test_the_command_reports_two_guarantees_and_its_model_works(run_command):
    write("t.jsonl", [*ROWS, {"text": "good", "label": "rare disease"}, {"label": "bad"}])
    options = [
        "--encoder",
        "bert",
        "--release-epsilon",
        16,
        "--train-epsilon",
        8,
        "--class",
        "fine",
        "--class",
        "bad",
    ]
    outcome = run_command(
        main, "train", "t.jsonl", "--out", "m", *options, "--text-column", "text", "--label-column", "label"
    )
    assert "Its releases: Certified: epsilon 16, delta 0" in outcome.out
    assert "Its weights: Certified: epsilon " in outcome.out
    assert "not protected" not in outcome.err
    assert "'rare disease', and add nothing" in outcome.err
    assert not any(b"rare disease" in path.read_bytes() for path in Path("m").rglob("*.json"))

    privacy = json.loads(Path("m/privacy.json").read_bytes())
    training, used = privacy["training"], privacy["training"]["mechanism"]
    assert (privacy["epsilon"], training["delta"], training["adjacency"]) == (16, 1e-6, "replace_one")
    assert (used["records"], used["sampling_rate"], used["steps"]) == (402, 51 / 402, 158)
    ideal = accounting.poisson_epsilon(
        used["noise_multiplier"], delta=1e-6, sampling_rate=51 / 402, steps=158, adjacency="replace_one"
    )
    assert 7.99 < ideal <= training["epsilon"] <= 8
    assert "both epsilons" in privacy["not_covered"][0]

    write("dev.jsonl", ROWS[:40])
    assert run_command(main, "evaluate", "dev.jsonl", "--model", "m", "--json").json["score"] > 0.8
    run_command(main, "release", "dev.jsonl", "--model", "m", "--out", "z", "--label-epsilon", 1)
    assert nvdp_jax.Release.load("z").privacy.to_dict()["training"] == training | {
        "not_covered": tuple(training["not_covered"])
    }


@pytest.mark.parametrize(
    ("declared", "labels"),
    [
        ({"classes": ["a", "b", "unused"]}, ["a", "b", "a", "c"]),
        ({"score_range": (0, 5)}, ["1", "4.5", "2", "1e9"]),
        ({"task_agnostic": True, "mechanism": "gaussian"}, ["a"] * 4),
    ],
)
def test_rows_reach_the_folder_only_through_the_noisy_sums(monkeypatch, declared, labels):
    """With every sum replaced by zero, two unrelated tables must give the same folder."""
    honest = dp_jax.Plan.clipped_grad

    def blind(plan, *arguments, **options):
        def grad(params, batch):
            clipped = honest(plan, *arguments, **options)(params, batch)
            return dataclasses.replace(clipped, total=jax.tree.map(jnp.zeros_like, clipped.total))

        return grad

    monkeypatch.setattr(dp_jax.Plan, "clipped_grad", blind)
    monkeypatch.setattr("accounting._epsilon.poisson.calibrate", lambda *_, **__: 0.1)
    monkeypatch.setattr("secrets.token_hex", lambda _: "id")
    tables = {
        "one": [{"text": "good", "label": labels[n % 2]} for n in range(16)],
        "two": [{"text": "the dull film " * (n % 5), "label": [*labels[2:], None][n % 3]} for n in range(16)],
    }
    for name, rows in tables.items():
        nvdp_jax.train(
            rows,
            **(PRIVATE if "task_agnostic" in declared else LABELLED),
            **declared,
            epochs=3,
            insecure_seed=0,
        ).save(name)
    files = [path.relative_to("one") for path in Path("one").rglob("*") if path.is_file()]
    assert Path("sender.safetensors") in files
    assert [name for name in files if Path("one", name).read_bytes() != Path("two", name).read_bytes()] == []
    assert not nvdp_jax.Model.load("one").privacy.training.private
    assert "the model's weights, the receiver's included" in nvdp_jax.Model.load("one").privacy.not_covered


@pytest.mark.parametrize("declared", [(["a", "b"], None), (None, (0, 5))])
def test_replacing_a_row_changes_no_other_rows_entry(declared):
    task, encoder = declared_task(*declared, None), load("roberta")
    labels = task.labels if declared[0] else ("1", "4")
    rows = [{"x": "good " * n, "y": "the film", "label": labels[n % 5 == 0]} for n in range(1, 11)]

    def entries(first):
        return dp_sgd_examples.read(reading.read([first, *rows]), encoder, ("x", "y"), (1,), "label", task)

    usual = entries(rows[0])
    for first in ({"x": "", "y": "a", "label": labels[0]}, {"x": "dull " * 99, "y": "a", "label": "1e9"}, {}):
        other = entries(first)
        for before, after in zip(usual, other, strict=True):
            np.testing.assert_allclose(before[1:], after[1:], atol=1e-6)
        assert other.usable[0] == (first.get("label") == "1e9" and not declared[0])
        assert np.abs(other.goals).max() <= math.sqrt(3) + 1e-6


def test_the_centre_is_estimated_inside_the_plan_and_shrinks_under_noise(monkeypatch):
    def centre(noise):
        monkeypatch.setattr("accounting._epsilon.poisson.calibrate", lambda *_, **__: noise)
        plan = dp_sgd.plan(4000, epsilon=1, delta=1e-6, epochs=1, seed=0)
        rows = dp_sgd_examples.PrivateExamples(
            np.full((4000, 1, 100), 7, np.float32), None, np.ones(4000, bool)
        )
        found = dp_sgd._centre(plan, plan.batches(rows), 4, 100)
        assert plan.steps_drawn == 4
        return found

    np.testing.assert_allclose(centre(1.0), 1, atol=0.1)
    assert np.linalg.norm(centre(1000.0)) < 30  # unshrunk, it would be near 100


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give --class"),
        ({"classes": ["a", "b"], "score_range": (0, 1)}, "give --class"),
        ({"classes": ["a", "a "]}, "two or more"),
        ({"classes": ["bad", "fine"], "text_columns": None}, "no header"),
        ({"classes": ["bad", "fine"], "label_column": None}, "no header"),
        ({"classes": np.array(["yes", "no"])}, "none of the labels"),
        ({"score_range": (1, 1)}, "lower and then a higher"),
        ({"score_range": (0, 1), "task": "classification"}, "--task classification"),
        ({"classes": ["a", "b"], "fine_tune": True}, "--fine-tune does not go"),
        ({"classes": ["a", "b"], "task_agnostic": True, "label_column": None}, "--class does not go"),
        ({"classes": ["a", "b"], "train_epsilon": None}, "--class does not go"),
        ({"classes": ["a", "b"], "train_epsilon": 0}, "training epsilon"),
        ({"classes": ["a", "b"], "train_delta": 1}, "training delta"),
        ({"mechanism": "paper", "release_epsilon": None}, "--train-epsilon does not go"),
    ],
)
def test_options_that_would_leave_something_unprotected_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        nvdp_jax.train(ROWS[:8], **LABELLED | options)


@pytest.mark.parametrize(
    "options",
    [
        {"release_epsilon": 8, "fine_tune": True},
        {"release_epsilon": 16, "train_epsilon": 8, "classes": ["bad", "fine"]},
    ],
)
def test_eight_devices_train_as_one_does(on_every_device, monkeypatch, options):
    def trained(name):
        model = nvdp_jax.train(
            ROWS[:64],
            encoder="bert",
            text_columns=["text"],
            label_column="label",
            epochs=1,
            insecure_seed=0,
            **options,
        )
        model.save(name)
        return model.release(ROWS[:8], no_privacy=True).sample.z, load_file(
            f"{name}/receiver/model.safetensors"
        )

    monkeypatch.setattr("nvdp_jax._training.frozen_encoder._LEAST_STEPS", 1)
    used, put = set(), jax.device_put
    alone = trained("one")
    monkeypatch.setattr(jax, "device_put", lambda x, to=None: used.add(to and to.num_devices) or put(x, to))
    with on_every_device():
        shared = trained("eight")
    assert used - {None} == {8}
    jax.tree.map(lambda one, many: np.testing.assert_allclose(many, one, atol=5e-3), alone, shared)
