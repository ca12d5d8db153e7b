"""Whatever a release offered is still offered. Each JSON file here was written by `interface.py`."""

import importlib
import json
import runpy
import types
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASES = pytest.mark.parametrize("release", sorted(HERE.glob("*.json")), ids=lambda path: path.stem)
interface = types.SimpleNamespace(**runpy.run_path(str(HERE / "interface.py")))


def pinned(release, part):
    entries = json.loads(release.read_text()).items()
    found = {name.removeprefix(f"{part}: "): value for name, value in entries if name.startswith(part)}
    assert len(found) > 10
    return found


def positional(parameters):
    return [parameter for parameter in parameters if parameter.split()[1].startswith("positional")]


@RELEASES
def test_names_and_signatures(release):
    today = interface.python_interface()
    for name, before in pinned(release, "python").items():
        assert name in today
        if before is not None:
            now = today[name]
            # A default may improve, and a required parameter may gain one.
            assert {" ".join(parameter.split()[:2]) for parameter in before} <= {
                " ".join(parameter.split()[:2]) for parameter in now
            }, name
            assert {p for p in now if p.endswith("required") and "var_" not in p} <= {*before}, name
            order, earlier_order = ([p.split()[0] for p in positional(each)] for each in (now, before))
            assert order[: len(earlier_order)] == earlier_order, name


@RELEASES
def test_flags(release):
    today = interface.flags()
    for command, before in pinned(release, "flags").items():
        for flag in before:  # it may become optional, or repeatable
            assert any(now.startswith(flag.removesuffix(", required")) for now in today[command]), (
                command,
                flag,
            )
        assert {flag for flag in today[command] if flag.endswith("required")} <= {*before}, command


@RELEASES
def test_json_keys(release, tmp_path):
    today = interface.json_keys(tmp_path)
    for command, before in pinned(release, "json").items():
        assert {*before} <= {*today[command]}, command


@pytest.mark.parametrize("package", interface.PACKAGES)
def test_every_type_that_a_public_function_returns_is_public(package):
    assert {*interface.reachable(package)} - {*importlib.import_module(package).__all__} <= {
        *importlib.import_module("dp_jax").__all__
    }
