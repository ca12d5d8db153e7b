"""Every command that reads a table gives the same result for a spreadsheet's file as for a clean one."""

from pathlib import Path

import numpy as np
import pytest

from _dp_io import checkpoints
from nvdp_jax._cli import main
from nvdp_jax._columns import training_table
from nvdp_jax._columns.input_columns import Named
from nvdp_jax._training import receiver_head

pytestmark = pytest.mark.usefixtures("_workplace")

TEXTS = ["the film is great", "dull, very\ndull", "NA", "null", "a; b", "a bad film", "good", "plot"]
SCORES = ["3.5", "1.25", "2", "-0.5", "4.75", "1", "4.5", "2.5"]


@pytest.fixture(autouse=True)
def _tables(_workplace, monkeypatch):
    monkeypatch.setattr(receiver_head, "_STEPS", 20)
    rows = list(zip(TEXTS, SCORES, strict=True))
    Path("clean.csv").write_text("body,mark\n" + "".join(f'"{text}",{score}\n' for text, score in rows))
    saved = [f'"{text}";{score.replace(".", ",")}' for text, score in rows]
    lines = ["Films, May;", ";", " Body ;MARK", *saved[:3], "", *saved[3:], "", ""]
    Path("saved.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))


@pytest.mark.parametrize(
    ("command", "result"),
    [
        (
            "train {} --encoder bert --release-epsilon 8 --epochs 1 --text-column body --insecure-seed 0",
            "sender.safetensors",
        ),
        (
            "release {} --model model_v1_scores --label-epsilon 9 --insecure-seed 0"
            + 2 * " --text-column body",
            "",
        ),
        ("fit release_v1_cap.safetensors --labels {}", "model.safetensors"),
    ],
    ids=["train", "release", "fit"],
)
def test_a_spreadsheets_file_gives_the_result_of_a_clean_one(run_command, command, result):
    for name in ("clean", "saved"):
        arguments = command.format(f"{name}.csv").split()
        outcome = run_command(main, *arguments, "--label-column", "mark", "--out", name, "--json")
        assert outcome.json["records"] == 8
        assert "counting from 0" not in outcome.err
    np.testing.assert_equal(*(checkpoints.read_tensors(Path(name, result)) for name in ("clean", "saved")))


@pytest.mark.parametrize(
    "command",
    [
        "train quoted.tsv --encoder bert --release-epsilon 8 --out new",
        "release quoted.tsv --model model_v1_cap --out new",
        "evaluate quoted.tsv --model model_v1_cap",
        "fit release_v1_cap.safetensors --labels quoted.tsv --out new",
    ],
)
def test_every_command_asks_for_the_quoting_of_an_ambiguous_file_and_takes_it(run_command, command):
    Path("quoted.tsv").write_text('sentence\tlabel\n"dull\nfilm"\t"a ""b"""\n')
    refused = run_command(main, *command.split())
    assert (refused.status, Path("new").exists()) == (2, False)
    assert "give --quoting standard" in refused.err
    # A missing column stops the command once it has read the rows, and before the slow work.
    column = "--text-column" if command.startswith("release") else "--label-column"
    settled = run_command(main, *command.split(), "--quoting", "standard", column, "other")
    assert "has no column 'other'" in settled.err


@pytest.mark.parametrize(
    ("encoder", "title", "header", "options"),
    [
        ("bert", "File", "text,n", {}),
        ("wav2vec2", "Text", "path,n", {}),
        ("bert", "Text", "body,n", {"named": Named(["body"])}),
        ("bert", "Text", "body,label", {"task_agnostic": False}),
    ],
)
def test_training_finds_the_header_by_the_columns_that_it_uses(encoder, title, header, options):
    Path("a.csv").write_text(f"{title}\n{header}\na,1\n")
    usual = {"named": Named(), "label_column": None, "task_agnostic": True}
    table = training_table.read("a.csv", encoder, **usual | options)
    assert table.rows == [dict(zip(header.split(","), ["a", "1"], strict=True))]


def test_blank_lines_in_one_column_of_labels_do_not_shift_them(run_command):
    saved = [score.replace(".", ",") for score in SCORES]
    Path("saved.csv").write_text("\n".join(["My marks", "mark", *saved[:2], "", *saved[2:], "", ""]))
    for name in ("clean", "saved"):
        options = ["--labels", f"{name}.csv", "--label-column", "mark", "--out", name]
        run_command(main, "fit", "release_v1_cap.safetensors", *options)
    assert Path("clean/model.safetensors").read_bytes() == Path("saved/model.safetensors").read_bytes()


def test_bad_and_huge_rows_keep_their_slots_and_are_named(run_command):
    Path("a.csv").write_text(f"sentence,n\ngood,1\n,2\n{'good ' * 2_000_000},3\nshort\ngood,5\n")
    outcome = run_command(main, "release", "a.csv", "--model", "model_v1_cap", "--out", "z", "--json")
    assert outcome.json["records"] == 5
    for named in ("placeholder (counting from 0: 1, 3)", "tokens (counting from 0: 2)", "from 0: 4)"):
        assert named in outcome.err
