import ast
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loss.py"


def test_it_is_short_and_uses_public_names_alone():
    _docstring, *statements = ast.parse(EXAMPLE.read_text()).body
    code = "\n".join(map(ast.unparse, statements))
    assert len(code.splitlines()) < 10
    assert "._" not in code
    assert " _" not in code


def test_it_makes_predictions_surer_within_its_epsilon():
    def apply(params, inputs):
        return inputs * params["norm"]["scale"]

    def impurity(params):
        return float(np.mean(1 - np.sum(jax.nn.softmax(apply(params, stream)) ** 2, axis=-1)))

    adapter = runpy.run_path(str(EXAMPLE))["gini_adapter"](apply)
    params, stream = {"norm": {"scale": np.ones(4, "f")}}, np.random.default_rng(0).normal(size=(30, 64, 4))
    state, step = adapter.init(params), jax.jit(adapter.step)
    for batch in stream:
        state, _ = step(params, state, batch)
    assert impurity(adapter.merge(params, state)) < impurity(params) - 0.1
    assert adapter.epsilon(delta=1e-6) == pytest.approx(10)
