import ast
import re
import runpy
from pathlib import Path

import nvdp_jax

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_nvib_model.py"


def test_it_is_short_and_uses_public_names_alone():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 50
    nodes = list(ast.walk(ast.parse(source)))
    imports = "\n".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert not re.search(r"\b_", imports)
    assert not [node.attr for node in attributes if node.attr.startswith("_")]
    ours = {node.attr for node in attributes if ast.unparse(node.value) == "nvdp_jax"}
    assert {"NVIB", "sample", "release", "certified_epsilon"} <= ours <= set(nvdp_jax.__all__)


def test_it_tells_ten_digits_apart_from_releases_alone(capsys):
    runpy.run_path(str(EXAMPLE))
    out = capsys.readouterr().out
    assert float(re.search(r"Accuracy from releases: ([\d.]+)%", out)[1]) > 70
    assert "Certified epsilon for each image: 8.00" in out
