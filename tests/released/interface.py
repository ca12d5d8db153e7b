"""Describes what a version offers: public names, signatures, flags and the keys of its JSON.

To pin a release, run this file with that release first on the path, from a folder that is not a checkout:

    PYTHONPATH=RELEASE python interface.py > COMMIT.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import shutil
import tempfile
import typing
from pathlib import Path

import numpy as np
import typer.main
from PIL import Image

TESTS = Path(__file__).parents[1]
PROGRAMS = {"dp-account": "accounting", "dp-tta": "tta_jax", "nvdp": "nvdp_jax"}
PACKAGES = ("accounting", "dp_jax", "nvdp_jax", "tta_jax")
OPAQUE = {"AdapterState", "Method"}  # returned only to be passed back
LOADED = {"Classifier", "TorchClassifier"}  # their constructors take internal types, so no program calls them
COMMANDS = """
    dp-account epsilon --noise-multiplier 2 --delta 1e-6
    dp-account noise --epsilon 2 --delta 1e-6
    dp-account compose --pure 1 --delta 1e-6
    dp-account plot --noise-multiplier 2 --delta 1e-6 --out plot.svg
    dp-tta adapt photos --model vit --epsilon 4 --ledger book --budget 9 --out adapted
    dp-tta predict photos --model adapted --predictions classes.csv
    dp-tta evaluate photos --model adapted --source vit
    dp-account ledger book
    dp-account explain adapted
    nvdp train rows.csv --encoder bert --release-epsilon 8 --epochs 1 --out model
    nvdp release rows.csv --model model --label-epsilon 2 --out release.safetensors
    nvdp predict release.safetensors --model model --predictions labels.csv
    nvdp fit release.safetensors --out head
    nvdp evaluate rows.csv --model model --draws 1
"""


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in (*PACKAGES, "_dp_io", "_dp_nn")


def public_members(cls):
    inherited = {*dir(tuple), "replace"}
    return {
        name: member for name, member in inspect.getmembers(cls) if name[0] != "_" and name not in inherited
    }


def returned_types(value):
    """Our classes that a function returns, or that a class's public fields, properties and methods give."""
    if not inspect.isclass(value):
        hints = [typing.get_type_hints(value).get("return")] if inspect.isroutine(value) else []
    else:
        members = (getattr(member, "fget", member) for member in public_members(value).values())
        hints = [cls for member in members if inspect.isroutine(member) for cls in returned_types(member)]
        hints += [hint for name, hint in typing.get_type_hints(value).items() if name[0] != "_"]
    for hint in hints:
        hints += typing.get_args(hint)
    return {hint for hint in hints if inspect.isclass(hint) and is_ours(hint)}


def reachable(package):
    """A package's public names, and the types that they lead to."""
    module = importlib.import_module(package)
    found = [(name, getattr(module, name)) for name in module.__all__]
    for name, value in found:
        if name not in OPAQUE:
            found += [(cls.__name__, cls) for cls in returned_types(value) if cls not in dict(found).values()]
    return dict(found)


def parameters(function):
    def default(value):
        return "required" if value is inspect.Parameter.empty else repr(value)

    listed = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name.lower()} {default(p.default)}" for p in listed if p.name[0] != "_"]


def python_interface():
    """From each dotted name to its parameters, or to None for an attribute."""
    found = {}
    for package in PACKAGES:
        exported = importlib.import_module(package).__all__
        for name, value in reachable(package).items():
            found[f"{package}.{name}"] = (
                parameters(value) if name in exported and name not in LOADED else None
            )
            if inspect.isclass(value) and name not in OPAQUE:
                fields = (
                    [field.name for field in dataclasses.fields(value)]
                    if dataclasses.is_dataclass(value)
                    else []
                )
                members = {field: None for field in fields if field[0] != "_"} | public_members(value)
                for member, item in members.items():
                    found[f"{package}.{name}.{member}"] = (
                        parameters(item) if inspect.isroutine(item) else None
                    )
                if issubclass(value, tuple):
                    found[f"{package}.{name} unpacks as {' '.join(value._fields)}"] = None
    return found


def command_group(program):
    return typer.main.get_command(importlib.import_module(f"{PROGRAMS[program]}._cli").app)


def flags():
    """From each command to its arguments and options, with how many values each takes."""

    def described(option):
        names = "|".join(option.opts) if option.param_type_name == "option" else "ARGUMENT"
        values = 0 if getattr(option, "is_flag", False) else option.nargs
        marks = {", repeated": option.multiple, ", required": option.required}
        return f"{names} takes {values}" + "".join(mark for mark, applies in marks.items() if applies)

    return {
        f"{program} {name}": [described(option) for option in command.params]
        for program in PROGRAMS
        for name, command in command_group(program).commands.items()
    }


def keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in {prefix + name, *keys(item, f"{prefix}{name}.")}}


def json_keys(folder):
    """From each command to the dotted keys that it prints with --json, on tiny models and files."""
    shutil.copytree(TESTS / "tta_jax" / "golden" / "hf_vit", folder / "vit")
    shutil.copytree(TESTS / "nvdp_jax" / "data" / "bert", folder / "bert")
    for shade, label in enumerate(("cat", "hound")):
        (folder / "photos" / label).mkdir(parents=True)
        Image.fromarray(np.full((8, 8, 3), 99 * shade, np.uint8)).save(folder / "photos" / label / "a.png")
    rows = (f"film {row} is {('bad', 'good')[row % 2]},{row % 2}\n" for row in range(8))
    (folder / "rows.csv").write_text("sentence,label\n" + "".join(rows))
    found = {}
    for program, *arguments in map(str.split, COMMANDS.strip().splitlines()):
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as out:
            command_group(program).main([*arguments, "--json"], standalone_mode=False)
        found[f"{program} {arguments[0]}"] = sorted(keys(json.loads(out.getvalue())))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"python": python_interface(), "flags": flags(), "json": json_keys(Path(scratch))}
    entries = ({f"{part}: {name}": value for name, value in found.items()} for part, found in parts.items())
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for entry in entries for name, value in entry.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
