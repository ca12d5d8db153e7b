"""`--help` answers at once, because it imports none of the large libraries."""

import json
import subprocess
import sys

import pytest

HEAVY = {"PIL", "flax", "huggingface_hub", "jax", "numpy", "scipy"}
# A new interpreter asks for the command's help and for that of each subcommand, and then lists its modules.
ASK_FOR_HELP = """
import contextlib, importlib, json, sys
import typer.main

command = importlib.import_module(sys.argv[1])
for words in [[], *([name] for name in typer.main.get_command(command.app).commands)]:
    sys.argv = ["command", *words, "--help"]
    with contextlib.suppress(SystemExit):
        command.main()
print(json.dumps(list(sys.modules)))
"""


@pytest.mark.parametrize(("package", "subcommand"), [("tta_jax", "adapt"), ("nvdp_jax", "release")])
def test_no_help_page_imports_a_large_library(package, subcommand):
    done = subprocess.run(
        [sys.executable, "-c", ASK_FOR_HELP, f"{package}._cli"], capture_output=True, check=True, text=True
    )
    *pages, modules = done.stdout.splitlines()
    assert done.stderr == ""
    assert any(line.startswith("Usage:") and f" {subcommand} " in line for line in pages)
    assert HEAVY & set(json.loads(modules)) == set()
