import ast
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BELOW = {
    "_dp_io": set(),
    "accounting": {"_dp_io"},
    "dp_jax": {"accounting"},
    "tta_jax": {"_dp_io", "accounting", "dp_jax"},
    "nvdp_jax": {"_dp_io", "accounting", "dp_jax"},
}


@pytest.mark.parametrize("package", BELOW)
def test_imports_point_one_way(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                imported |= {name.partition(".")[0] for name in names}
    assert imported & {*BELOW, "benchmarks", "torch", "transformers", "timm"} <= BELOW[package] | {package}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "accounting",
                "adaptation",
                "audit",
                "budgets",
                "mechanism",
                "nvdp-maths",
                "training",
            )
        ),
    ],
)
def test_the_python_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_the_demo_gains_from_adapting_and_its_receiver_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--plot", str(tmp_path / "demo.png")])
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    before, after, clean, *released = map(float, re.findall(r": +([\d.]+)%", capsys.readouterr().out))
    assert after > before + 5
    assert released[0] < 30 < 75 < released[-1] < clean + 2
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
