import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tta_jax._core import parameters


@pytest.fixture
def timing(benchmark, monkeypatch, tmp_path):
    (tmp_path / "entrants.py").write_text(
        "import numpy as np\nfrom races.timing import Runner\n"
        "def gives(value):\n    return Runner(lambda: None, lambda: np.array([value]), 7.0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = benchmark("races.timing")
    monkeypatch.setattr(module, "device", lambda: ("tpu", ""))  # one worker starts faster
    return module


def test_contestants_must_agree_on_what_they_compute(timing):
    pair = [timing.Contestant(str(x), "entrants.gives", {"value": x}, computes="sum") for x in (2.0, 2.5)]
    first, second = timing.measure(pair, rounds=1, tolerance=0.3)
    assert (first.disagreement, second.disagreement, second.flops, len(second.seconds)) == (0, 0.25, 7, 1)
    with pytest.raises(ValueError, match=r"2\.5 computes another sum"):
        timing.measure(pair, rounds=1, tolerance=0.2)


def test_nested_spans_of_compilation_count_once(timing, monkeypatch):
    monkeypatch.setattr(timing, "_COMPILING", [(1, 2), (0, 3), (2.5, 4), (6, 7)])
    assert timing._compiling() == 5


def test_a_target_compares_the_best_entry_of_each_team(benchmark):
    speed = benchmark("speed")
    rows = [{"team": team, "seconds": x} for team, x in [("a", 9), ("a", 3), ("b", 8), ("c", 4), ("d", 1)]]
    found = [speed.verdict(speed.Target("a", *rest), rows) for rest in [(["b", "c"], 0.7), ([], 3)]]
    assert [(each["value"], each["met"]) for each in found] == [(0.75, False), (3, True)]


def test_the_operations_credited_to_a_vit_are_those_of_its_program(benchmark):
    adaptation = benchmark("races.adaptation")
    vit, image = adaptation.ViT(10, 16, 768, 3, 12, 3072, True, 1e-6, jnp.tanh), jnp.zeros((1, 224, 224, 3))
    params = jax.eval_shape(vit.init, jax.random.key(0), image)

    def gradient(params):
        norms = parameters.select(params, None)
        return jax.grad(lambda norms: vit.apply(parameters.merge(params, norms), image).sum())(norms)

    products = [e for e in jax.make_jaxpr(gradient)(params).eqns if e.primitive.name == "dot_general"]
    summed = [
        [e.invars[0].aval.shape[axis] for axis in e.params["dimension_numbers"][0][0]] for e in products
    ]
    counted = sum(
        2 * e.outvars[0].aval.size * np.prod(sizes) for e, sizes in zip(products, summed, strict=True)
    )
    assert 0.99 * counted < adaptation._vit_flops(vit, 197) <= counted


def test_an_earlier_revision_is_imported_from_its_own_folder_and_then_forgotten(benchmark, tmp_path):
    (tmp_path / "dp_jax.py").write_text("AGE = 'old'")
    ours = importlib.import_module("dp_jax")
    with benchmark("speed_revision").imports_from(tmp_path):
        assert importlib.import_module("dp_jax").AGE == "old"
    assert importlib.import_module("dp_jax") is ours


def test_a_peer_that_is_not_installed_is_left_out_with_its_targets(benchmark, timing):
    speed = benchmark("speed")
    ours = timing.Contestant("ours", "entrants.gives", {"value": 1.0})
    peer = ours._replace(team="peer", needs=["numpy", "no_such_peer"])
    targets = [speed.Target("ours", ["peer"], 1), speed.Target("ours", [], 1e12, "memory")]
    race = speed.run(speed.Race("title", [ours, peer], targets), rounds=0)
    assert [row["team"] for row in race["rows"]] == ["ours"]
    assert [target["figure"] for target in race["targets"]] == ["memory"]
    assert "whatever needs no_such_peer" in speed.text(race)
