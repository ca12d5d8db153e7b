"""ONNX's own backend node tests: each case of an operator that we claim passes, or is refused by name."""

import collections
import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from _dp_nn.graphs import interpreter, onnx_file
from _dp_nn.graphs.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS

CLAIMED = sorted([*OPERATORS, "Constant", "If"])
WITHOUT_CASES = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct"}  # see test_against_runtime.py
WITHOUT_NUMPY_FORM = {"AveragePool", "Conv", "MaxPool"}
TYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@pytest.fixture(scope="module")
def cases():
    """By operator. Importing a module makes its cases, and those of some unclaimed operators are slow."""
    wanted = {op.lower() for op in CLAIMED} | {"rangeop"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    by_operator = collections.defaultdict(list)
    for case in node_cases._NodeTestCases:
        (opset, *_), op = case.model.opset_import, case.model.graph.node[0].op_type
        if "_expanded" in case.name or opset.version > NEWEST_OPSET:
            continue
        if (
            onnx.defs.has(op, OLDEST_OPSET)
            and onnx.defs.get_schema(op, OLDEST_OPSET).since_version == opset.version
        ):
            opset.version = OLDEST_OPSET  # a case bears the opset in which its operator last changed
        by_operator[op].append(case)
    return by_operator


def arrays(value):
    if isinstance(value, list | tuple):
        return [arrays(part) for part in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_unclaimed(case):
    """The exceptions that docs/reference/onnx-operators.md makes."""
    graph, (inputs, outputs) = case.model.graph, arrays(case.data_sets[0])
    node = graph.node[0]
    attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    if any(x.dtype.name not in TYPES for x in jax.tree.leaves([inputs, outputs])):
        return True
    if any(not port.type.HasField("tensor_type") for port in graph.input):
        return True
    match node.op_type:
        case "Attention":
            return len(node.input) > 4 or len(node.output) > 1 or "left_window_size" in attributes
        case "AveragePool":
            return all(attributes.get(name) for name in ("ceil_mode", "count_include_pad", "dilations"))
        case "Dropout":
            return len(inputs) == 3 and bool(inputs[2])
        case "GatherND" | "ScatterND" | "ScatterElements":
            return attributes.get("reduction") == b"mean" or inputs[1].shape[-1] == 0
        case "If":
            return graph.output[0].type.HasField("optional_type")
        case "MaxPool":
            return len(node.output) > 1
        case "Resize":
            return (
                attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
                or attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch"
            )
    return False


def prepared(case):
    """The graph, its inputs that must be static, and the others."""
    graph = onnx_file.to_graph(case.model)
    interpreter.require_supported(graph)
    values = dict(zip((port.name for port in graph.inputs), arrays(case.data_sets[0][0]), strict=True))
    static = {name: values.pop(name) for name in interpreter.static_names(graph) & values.keys()}
    return graph, static, values


def run_on_numpy(case):
    graph, static, data = prepared(case)
    return interpreter.run(graph, static | data)


def run_traced(group):
    graphs, static, data = zip(*map(prepared, group), strict=True)
    return jax.jit(
        lambda data: [interpreter.run(graph, a | b) for graph, a, b in zip(graphs, static, data, strict=True)]
    )(data)


def assert_passes(case, outputs, as_type):
    expected = arrays(case.data_sets[0][1])
    assert jax.tree.structure(outputs) == jax.tree.structure(expected), case.name
    for got, wanted in zip(jax.tree.leaves(outputs), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, as_type(wanted.dtype)), case.name
        got = np.asarray(got)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, err_msg=case.name)
        else:
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner
            np.testing.assert_allclose(
                got.astype(float), wanted.astype(float), rtol, case.atol, err_msg=case.name
            )


def needs_64_bits(case):
    """Whether 32 bits cannot hold the case's numbers as closely as it asks."""
    return "float64" in case.name or any(
        x.dtype.kind in "iu" and x.size and abs(x.astype(float)).max() >= 2**31 and x.dtype.itemsize == 8
        for x in jax.tree.leaves(arrays(case.data_sets[0][1]))
    )


@pytest.mark.parametrize("op", sorted(set(CLAIMED) - WITHOUT_CASES))
def test_node_cases_pass_or_are_refused_by_name(op, cases):
    for case in filter(is_unclaimed, cases[op]):
        with pytest.raises(ValueError, match="Optional" if op == "If" else op):
            run_on_numpy(case)
    claimed = [case for case in cases[op] if not is_unclaimed(case)]
    assert claimed
    if op not in WITHOUT_NUMPY_FORM:
        for case in claimed:
            outputs = run_on_numpy(case)
            assert all(type(x) is np.ndarray for x in jax.tree.leaves(outputs)), case.name
            assert_passes(case, outputs, np.dtype)
    for wide in {needs_64_bits(case) for case in claimed}:
        group = [case for case in claimed if needs_64_bits(case) == wide]
        with jax.enable_x64(wide):
            for case, outputs in zip(group, run_traced(group), strict=True):
                assert_passes(case, outputs, jax.dtypes.canonicalize_dtype)


def test_the_manual_lists_the_operators_that_we_run():
    page = (Path(__file__).parents[3] / "docs/reference/onnx-operators.md").read_text()
    table = page.partition("## Operators")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == CLAIMED
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in page
