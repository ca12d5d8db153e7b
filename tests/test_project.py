import ast
import configparser
import importlib.metadata
import re
import runpy
import sys
from pathlib import Path

import pytest

import accounting._cli
import nvdp_jax._cli

ROOT = Path(__file__).parents[1]
PACKAGES = ("_dp_io", "_dp_nn", "accounting", "dp_jax", "nvdp_jax", "tta_jax")


def imported_at_the_top(package):
    """The distributions' top-level names that importing a package's modules needs."""
    found = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                found |= {name.partition(".")[0] for name in names}
    return found - {*PACKAGES, *sys.stdlib_module_names}


@pytest.fixture(scope="module")
def setup():
    (parser := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    return parser


def test_a_plain_install_holds_every_package_and_all_that_importing_them_needs(setup):
    assert setup["options.packages.find"]["include"].split(", ") == [f"{name}*" for name in PACKAGES]
    for folder in {path.parent for package in PACKAGES for path in (ROOT / package).rglob("*.py")}:
        assert (folder / "__init__.py").is_file()
    required = {re.match(r"[\w-]+", line)[0].lower() for line in setup["options"]["install_requires"].split()}
    providers = importlib.metadata.packages_distributions()
    for package in PACKAGES:
        for name in imported_at_the_top(package):
            assert providers[name][0].lower().replace("_", "-") in required


def test_every_extra_that_an_error_names_exists(setup):
    sources = [path for folder in (*PACKAGES, "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r'extra="(\w+)"', path.read_text("utf-8"))}
    assert {"audio", "dicom", "plot", "poisson", "tfds"} <= named <= {*setup["options.extras_require"]}


@pytest.mark.parametrize(
    ("module", "extra", "main", "arguments"),
    [
        (
            "matplotlib.figure",
            "plot",
            accounting._cli.main,
            "plot --noise-multiplier 1 --delta .1 --out a.png",
        ),
        ("tensorflow_datasets", "tfds", nvdp_jax._cli.main, "train tfds:a:b --encoder c --out d"),
    ],
)
def test_a_missing_extra_is_named(run_command, monkeypatch, module, extra, main, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    outcome = run_command(main, *arguments.split())
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert f"pip install 'dp-jax[{extra}]'" in outcome.err


def test_the_demo_gains_from_adapting_and_its_receiver_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--plot", str(tmp_path / "demo.png")])
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    before, after, clean, *released = map(float, re.findall(r": +([\d.]+)%", capsys.readouterr().out))
    assert after > before + 5
    assert released[0] < 30 < 75 < released[-1] < clean + 2
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
