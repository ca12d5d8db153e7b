"""The published model and its baselines."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import nvdp_jax
from nvdp_jax._cli import main
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._tasks import squared_error
from nvdp_jax._training import fine_tuning
from nvdp_jax._training.fine_tuning_objectives import LinearProbe, PaperObjective
from nvdp_jax.encoders._load import load

pytestmark = pytest.mark.usefixtures("_workplace")

CLIPPED = PublishedOptions(name="paper", mean_norm=2.0, std_floor=True, alpha_max=0.7)
STATES = np.random.default_rng(0).normal(size=(2, 5, 12)).astype(np.float32)
MASK = np.arange(5) < np.array([[5], [3]])
KEY = jax.random.key(0)


@pytest.mark.parametrize("skipped", [(), ("mean",), ("std",), ("alpha",), paper_networks.RULES])
def test_each_clipping_rule_acts_alone(skipped):
    paper = PublishedOptions.from_options(
        "paper",
        no_privacy=False,
        no_clipping=False,
        skip_rules=skipped,
        mean_norm=None if "mean" in skipped else 2.0,
        alpha_min=None,
        alpha_max=None if "alpha" in skipped else 0.7,
        kl_weight=None,
    )
    found = paper.clip(nvdp_jax.Posterior(np.float32([[3, 4]]), np.log([[0.1, 9]]), np.log([5.0])))
    np.testing.assert_allclose(found.mean, [[3, 4]] if "mean" in skipped else [[1.2, 1.6]], rtol=1e-6)
    np.testing.assert_allclose(
        np.exp(found.log_std), [[0.1 if "std" in skipped else 0.30151134, 9]], rtol=1e-6
    )
    np.testing.assert_allclose(np.exp(found.log_alpha), [5 if "alpha" in skipped else 0.7], rtol=1e-6)


@pytest.fixture(scope="module")
def started():
    objective = PaperObjective(paper_networks.network(CLIPPED, outputs=2, width=12, heads=3), squared_error)
    return objective, jax.jit(objective.init)(KEY, STATES, MASK)


@pytest.fixture(scope="module")
def found(started):
    objective, params = started
    return jax.device_get(jax.jit(objective.network.apply)({"params": params}, KEY, STATES, MASK))


def test_the_network_follows_the_papers_equations(started, found):
    _, params = started
    mean, log_std, log_alpha = found.posterior
    assert not mean[:, 0].any()
    assert not log_std[:, 0].any()
    np.testing.assert_allclose(np.exp(log_alpha[:, 0]), 0.7, rtol=1e-6)  # the prior is clamped too
    np.testing.assert_allclose(np.linalg.norm(mean[0, 1:], axis=1), 2, rtol=1e-5)
    assert np.median(np.exp(log_alpha[:, 1:][MASK])) == pytest.approx(0.35, rel=0.05)
    assert (found.sample.log_pi[1, 4:] == -np.inf).all()

    p, z, log_pi, x = jax.device_get(params), found.sample.z[1, :4], found.sample.log_pi[1, :4], STATES[1, :3]

    def dense(layer, x, axes=1):
        return np.tensordot(x, layer["kernel"], axes) + layer["bias"]

    def norm(x):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

    queries = dense(p["attention"]["query"], x)
    keys, values = (np.tensordot(z, p["attention"][name], 1) for name in ("key_kernel", "value_kernel"))
    scores = np.einsum("qhe,khe->qhk", queries, keys) / 2 + log_pi - (z**2).sum(1) / 4
    y = norm(
        dense(p["attention"]["output"], np.einsum("qhk,khe->qhe", special.softmax(scores, 2), values), 2)
    )
    y = norm(y + dense(p["mlp_out"], jax.nn.gelu(dense(p["mlp_in"], y))))
    np.testing.assert_allclose(found.outputs[1], dense(p["head"], y.mean(0)), atol=1e-5)


def test_the_kl_falls_with_the_schedule_and_our_receiver_leaves_the_model_alone(started, found):
    objective, params = started
    goals = np.ones((2, 2), np.float32)

    def gradients(params, left):
        def losses(params):
            return jnp.sum(jnp.stack(objective.losses(params, KEY, STATES, MASK, goals, left)), axis=1)

        return losses(params), jax.jacfwd(
            lambda scale: losses(params | {"nvib": optax.tree.scale(scale, params["nvib"])})
        )(1.0)

    params = params | {"receiver": jax.tree.map(lambda x: np.full(x.shape, 0.01, "f"), params["receiver"])}
    (start, _), (end, slopes) = (jax.jit(gradients)(params, left) for left in (1.0, 0.0))
    np.testing.assert_allclose(start[0] - end[0], 0.01 * found.kl.sum(), rtol=1e-3)
    assert end[0] > end[1]
    np.testing.assert_allclose(slopes[0], slopes[1], rtol=1e-5)


def reviews(digits):
    words = {"good good": "yes", "good great": "yes", "dull dull": "no", "dull poor": "no"}
    return [
        {"text": f"{word} {word} {d}" + " a" * (d % 2), "label": y}
        for d in digits
        for word, y in words.items()
    ]


def distance_from_bert(folder):
    gaps = jax.tree.map(np.subtract, load(folder).params, load("bert").params)
    return np.linalg.norm([np.linalg.norm(gap) for gap in jax.tree.leaves(gaps)])


def test_the_papers_model_learns_and_every_output_says_it_has_no_certificate(run_command):
    for name, digits in {"train": range(8), "test": [8, 9]}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, reviews(digits))))
    options = ["--mechanism", "paper", "--mean-norm", 3, "--alpha-max", 1]
    options += ["--epochs", 30, "--learning-rate", 6e-3, "--insecure-seed", 0]
    assert (
        "no certificate"
        in run_command(main, "train", "train.jsonl", "--encoder", "bert", "--out", "m", *options).out
    )
    record = json.loads(Path("m/privacy.json").read_bytes())
    assert (record["private"], record["epsilon"]) == (False, None)
    assert "no certificate" in record["not_covered"][0]
    assert distance_from_bert("m/encoder") > 0.1

    assert "no certificate" in run_command(main, "evaluate", "test.jsonl", "--model", "m").out
    found = run_command(main, "evaluate", "test.jsonl", "--model", "m", "--json", "--insecure-seed", 0).json
    assert found["score"] > 0.85
    assert found["receiver_score"] > 0.75
    empirical = found["empirical"]
    assert (found["certified"]["epsilon"], empirical["max_divergence"], empirical["bayesian_epsilon"]) == (
        None,
    ) * 3
    assert empirical["infinite_pairs"] >= 16 / 28
    assert (empirical["equal_length"]["pairs"], empirical["papers_average"] > 0) == (12, True)

    Path("new.csv").write_text("text\nthe 9 is good\n\nthe 9 is dull a\n")
    release = ["release", "new.csv", "--model", "m", "--out", "z"]
    assert "pass --no-privacy" in run_command(main, *release).err
    assert "no certificate" in run_command(main, *release, "--no-privacy").out
    stored = nvdp_jax.Release.load("z")
    assert (stored.sample.z.shape, stored.privacy.epsilon) == ((3, 25, 12), math.inf)
    assert np.isfinite(stored.sample.log_pi).sum(axis=1).tolist() == [7, 1, 8]
    assert (
        run_command(main, "predict", "z", "--model", "m", "--predictions", "p.csv", "--json").json["records"]
        == 3
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mechanism": "vib", "epochs": 120},
        {"mechanism": "paper", "no_privacy": True, "epochs": 30, "learning_rate": 6e-3},
    ],
)
def test_the_baselines_learn_on_a_frozen_encoder(options):
    model = nvdp_jax.train(reviews(range(8)), encoder="bert", freeze=True, insecure_seed=0, **options)
    model.save("m")
    assert distance_from_bert("m/encoder") == 0
    found = nvdp_jax.Model.load("m").evaluate(reviews([8, 9]), draws=5, insecure_seed=0)
    assert (found.score > 0.85, found.certified.private) == (True, False)
    if options["mechanism"] == "vib":
        assert (found.empirical.pairs, found.empirical.max_divergence > 0) == (28, True)
    else:
        assert (found.empirical, found.score_std) == (None, 0)


def tune(goals, epochs, rows):
    encoder = load("bert")
    items = [encoder.prepare((f"{row % 10} {row // 10 % 10} {row // 100}",)) for row in range(rows)]
    probe = LinearProbe(1, squared_error)
    settings = {"layers": (2,), "frozen": True, "rate": 1e-3, "insecure_seed": 0}
    return fine_tuning.tune(probe, encoder, items, np.float32(goals)[:, None], epochs=epochs, **settings)


def test_a_step_that_is_not_finite_is_skipped_and_counted(capsys):
    tuned = tune([np.nan] + [1] * 63, 3, 64)
    assert tuned.non_finite_steps == 3
    assert 0 < optax.tree.norm(tuned.params) < np.inf
    assert "3 of 6 training steps" in capsys.readouterr().err


def test_training_stops_once_held_out_rows_stop_improving(capsys):
    tune(np.zeros(200), 10, 200)
    err = capsys.readouterr().err
    assert "Epoch 4 of 10" in err
    assert "Epoch 5 of 10" not in err
