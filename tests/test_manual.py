"""The examples of README.md and docs/ run, with tiny models and files in place of the real ones."""

import functools
import re
import shlex
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import typer.main
from PIL import Image

import accounting._cli
import nvdp_jax._cli
import tta_jax._cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = {"dp-account": accounting._cli, "dp-tta": tta_jax._cli, "nvdp": nvdp_jax._cli}
# These pages' commands take long on any model, or are those of the README.
ONLY_PARSED = re.compile(r"docs/(benchmarks/.*|methods/nvdp-paper|guides/adaptation)")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = {
    "google/vit-base-patch16-224": ROOT / "tests/tta_jax/golden/hf_vit",
    MINILM: ROOT / "tests/nvdp_jax/data/bert",
}


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.partition(" ")[0] in PROGRAMS]


def pages(having):
    return pytest.mark.parametrize("page", [page for page in PAGES if having(page)], ids=name_of)


@pytest.fixture(scope="module")
def trained():
    """Several pages train the same model."""
    return {}


@pytest.fixture(autouse=True)
def _files(_workplace, monkeypatch, trained):
    train = nvdp_jax.train

    def train_once(data, **options):
        key = tuple(options.get(name) for name in ("encoder", "release_epsilon", "train_epsilon"))
        if key not in trained:
            trained[key] = train(data, **options | {"epochs": 1})
        return trained[key]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: str(TINY[name]))
    for module in (nvdp_jax, nvdp_jax._cli):
        monkeypatch.setattr(module, "train", train_once)
    monkeypatch.setattr("nvdp_jax._training.receiver_head._STEPS", 2)
    rng = np.random.default_rng(0)
    for folder in ("photos", "new-photos", "labelled-photos", "scans"):
        for name in ("cat", "hound"):
            Path(folder, name).mkdir(parents=True)
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(Path(folder, name, "a.png"))
    rows = [("sentence", "label", "patient")]
    rows += [(f"film {row} is {('bad', 'good')[row % 2]}", str(row % 2), f"p{row // 3}") for row in range(8)]
    for name in ("train.tsv", "dev.tsv", "private.tsv", "private.csv", "mine.csv", "notes.csv"):
        separator = "\t" if name.endswith(".tsv") else ","
        Path(name).write_text("".join(separator.join(row) + "\n" for row in rows))


@pages(functools.partial(blocks, language="python"))
def test_the_python_examples_run(page):
    for example in blocks(page, "python"):
        exec(example, {})


@pages(commands)
def test_the_commands_run(run_command, page):
    if page.stem == "budgets":  # it starts from the model of another page
        nvdp_jax.train("train.tsv", encoder=MINILM, release_epsilon=8).save("model")
    for program, name, *arguments in commands(page):
        if ONLY_PARSED.fullmatch(name_of(page)):
            typer.main.get_command(PROGRAMS[program].app).commands[name].make_context(name, arguments)
        else:
            outcome = run_command(PROGRAMS[program].main, name, *arguments)
            assert outcome.status == 0, outcome.err
