"""The trial of the NVDP paper, at a tiny size."""

import math
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from _dp_io import cli
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._tasks import squared_error

pytestmark = pytest.mark.usefixtures("_workplace")


@pytest.fixture
def trial(benchmark, run_command):
    """Runs the script on a task in which one word gives the label, and returns its table's rows."""
    rows = "".join(f"a {('bad', 'good')[row % 2]} film\tit is\t{row % 2}\n" for row in range(32))
    Path("glue/RTE").mkdir(parents=True)
    for name in ("train", "dev"):
        Path(f"glue/RTE/{name}.tsv").write_text("sentence1\tsentence2\tlabel\n" + rows)
    benchmark("harness.paper_runs")._split.cache_clear()
    app = benchmark("nvdp_paper").app
    return lambda options: run_command(lambda: cli.run(app), "glue", "--draws", 1, *options.split())


def table(outcome):
    assert outcome.status == 0, outcome.err
    lines = [line for line in outcome.out.splitlines() if line.startswith("| ")]
    headings, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def test_the_full_grid_is_the_papers(benchmark):
    script = benchmark("nvdp_paper")
    runs = script.runs_of(script.PAPERS, script.COMPARED, learning_rate=None, freeze=False)
    # Three encoders, five tasks and five seeds, each with one plain model and two others at four KL weights.
    assert len(runs) == 3 * 5 * 5 * (1 + 2 * 4)
    assert {Path(run.encoder).name for run in runs} == {
        "bert-base-uncased",
        "bert-large-uncased",
        "roberta-base",
    }


def test_the_full_grid_runs_on_bert_and_roberta_and_resumes(trial):
    tiny = "--full-grid --encoder bert --encoder roberta --task RTE --kl-weight 0.1 --epochs 1"
    first = trial(f"{tiny} --seeds 1")
    rows = table(first)
    assert len(rows) == first.err.count("Run ") == 6
    for encoder in ("bert", "roberta"):
        for variant in ("unclipped", "clipped"):
            row = rows[f"{encoder}, random start, KL 0.1, RTE, {variant}"]
            assert all(row.values())
            assert 0 < float(row["papers' average"]) < math.inf
    assert Path("runs/nvdp/paper.png").read_bytes().startswith(b"\x89PNG")

    assert table(trial(f"{tiny} --seeds 2 --finished")) == rows
    second = trial(f"{tiny} --seeds 2")
    assert second.err.count("Run ") == second.err.count("seed=1") == 6
    assert {row["seeds"] for row in table(second).values()} == {"2"}


def test_the_plain_model_learns_and_scores_the_held_out_rows_too(trial):
    options = "--encoder bert --task RTE --variant plain --seeds 1 --epochs 30 --learning-rate 0.01"
    row = table(trial(f"{options} --held-out"))["bert, RTE, plain"]
    assert (row["held-out score"], row["score"]) == ("100.0", "100.0")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--encoder bert --task RTE --task MRPC", "MRPC"),
        ("--encoder bert --encoder ./absent --task RTE", "absent"),
        ("--encoder bert --task RTE --start theirs", "theirs"),
        ("--encoder bert --task RTE --learning-rate 0", "the learning rate"),
        ("--encoder bert --task RTE --finished", "none of these runs has finished"),
    ],
)
def test_a_mistake_is_refused_before_any_training(trial, options, cause):
    outcome = trial(options)
    assert outcome.status == 2
    assert cause in outcome.err
    assert "Run " not in outcome.err


def test_a_result_that_could_not_be_kept_is_not_computed(benchmark):
    Path("a file").touch()
    with pytest.raises(OSError, match="a file"):
        benchmark("harness.result_cache").remembered(Path("a file"), "key", lambda: pytest.fail("it ran"))


def test_the_table_gives_the_spread_of_the_seeds(benchmark, capsys):
    def seed(score, average, worst, infinite):
        exact = {"max_divergence": worst, "infinite_pairs": infinite, "bayesian_epsilon": 9286.6}
        result = {"metric": "accuracy", "metrics": {"accuracy": score}, "metrics_std": {}}
        result |= {"receiver_score": score, "non_finite_steps": 0, "cpu_seconds": 1}
        return {"dev": result | {"empirical": exact | {"papers_average": average, "equal_length": exact}}}

    report, run = benchmark("harness.paper_report"), benchmark("harness.paper_runs").Run
    results = {
        run("bert", "RTE", "clipped", epochs=1, seed=0): seed(0.80, 48.54, 34951, 0.0),
        run("bert", "RTE", "clipped", epochs=1, seed=1): seed(0.84, 18.3, math.inf, 1.0),
    }
    report.show("Title", report.by_setting(results))
    row = table(SimpleNamespace(status=0, out=capsys.readouterr().out))["bert, RTE, clipped"]
    assert (row["score"], row["best seed"]) == ("82.0 ± 2.8", "84.0")
    assert row["papers' average"] == "18.3 to 48.5"
    assert row["equal length: worst divergence"] == "35,000 to inf"
    assert row["equal length: infinite pairs, %"] == "0 to 100"
    assert row["equal length: Bayesian epsilon"] == "9,290"


def test_the_authors_starts(benchmark):
    starts = benchmark("harness.paper_starts").STARTS
    clipped = PublishedOptions(name="paper", mean_norm=2.0, std_floor=True, alpha_max=0.7)
    network = paper_networks.network(clipped, outputs=2, width=32, heads=2)
    states = np.random.default_rng(0).normal(size=(2, 5, 32)).astype(np.float32)

    def layer(name):
        init = jax.jit(starts[name](network, squared_error).init)
        return init(jax.random.key(0), states, np.ones((2, 5), bool))["nvib"]

    identity, random = layer("identity"), layer("random")
    np.testing.assert_array_equal(identity["mean"]["kernel"], np.eye(32))
    np.testing.assert_allclose(np.exp(identity["log_variance"]["bias"] / 2), 0.1, rtol=1e-6)
    np.testing.assert_array_equal(identity["alpha_quadratic"]["kernel"], 1 / (2 * 4))
    np.testing.assert_array_equal(identity["alpha_linear"]["bias"], -10)
    for name in ("mean", "log_variance"):
        np.testing.assert_allclose(random[name]["kernel"].std(), 0.02, rtol=0.1)
    assert not np.array_equal(random["mean"]["kernel"], random["log_variance"]["kernel"])
    assert not any(np.any(dense.get("bias", 0)) for dense in random.values())
