"""Tables of paths, against the folder whose files they list."""

import json
import os
import shutil

import numpy as np
import pytest

import tta_jax
from tta_jax._cli import main
from tta_jax._images import batching, class_folders
from tta_jax._images.image_set import open_images


@pytest.fixture
def table(photos):
    def write(*lines, name="list.csv"):
        (photos / name).write_text("\n".join(lines) + "\n", "utf-8")
        return photos / name

    return write


def records(source, **options):
    return [(one.id, [file.name for file in one.paths]) for one in open_images(source, **options).records]


@pytest.mark.parametrize("group_by", [None, "folder"])
def test_a_table_in_any_order_gives_the_records_of_its_folder(photos, contents, table, group_by):
    expected = records(photos, group_by=group_by)
    for seed in range(2):
        names = batching.shuffled(list(contents), seed)
        assert records(listed := table("path", *names), group_by=group_by) == expected
        assert [file.name for file in open_images(listed).files] == names


def test_every_spelling_of_a_path_is_one_record(photos, contents, table, monkeypatch, capsys):
    spellings = ["cat/0.png", "./cat//0.png", "cat\\0.png", "hound/../cat/0.png", f"{photos}/cat/0.png"]
    table("File", *spellings)
    monkeypatch.chdir(photos / "hound")
    (record,) = open_images("../list.csv").records
    assert (record.id, record.paths[0].path.read_bytes()) == ("cat/0.png", contents["cat/0.png"])
    assert "4 rows of ../list.csv repeat" in capsys.readouterr().err


@pytest.mark.parametrize("other", ["soft.png", "hard.png", "folder/0.png", "../photos/cat/0.png"])
def test_one_file_is_refused_in_two_records_and_allowed_twice_in_one(photos, table, other):
    (photos / "soft.png").symlink_to("cat/0.png")
    (photos / "folder").symlink_to("cat")
    os.link(photos / "cat" / "0.png", photos / "hard.png")
    listed = table("path,two,one", "cat/0.png,ann,ann", f"{other},bo,ann")
    for group_by in (None, "two"):
        with pytest.raises(ValueError, match="lists one file as both"):
            records(listed, group_by=group_by)
    assert [id_ for id_, _ in records(listed, group_by="one")] == ["ann"]


def test_a_missing_or_damaged_file_keeps_its_slot_and_changes_no_other(photos, contents, table, classifier):
    def batch():
        files = [record.paths[0] for record in open_images(table("path", *contents)).records]
        return next(batching.read([files], classifier, 10, ""))

    whole = batch()
    (photos / "cat" / "0.png").unlink()
    (photos / "hound" / "4.png").write_bytes(b"x")
    broken = batch()
    assert broken.readable.tolist() == [name not in ("cat/0.png", "hound/4.png") for name in contents]
    np.testing.assert_array_equal(broken.pixels[broken.readable], whole.pixels[broken.readable])


def test_a_listed_file_is_read_whatever_its_extension(photos, table, classifier):
    (photos / "cat" / "0.png").rename(photos / "scan.img")
    files = open_images(table("path", "scan.img", "cat", "a\0.png", "x" * 300)).records
    (batch,) = batching.read([[record.paths[0] for record in files]], classifier, 4, "")
    assert batch.readable.tolist() == [False, False, True, False]
    assert [record.paths[0].digest() is not None for record in files] == batch.readable.tolist()


def test_people_whose_names_only_look_different_are_one(table):
    rows = [("2/2.png", "Zoë  B"), ("cat/0.png", 7), ("cat/3.png", "Zoe\u0308 B\u200b"), ("hound/1.png", "7")]
    listed = table(*(json.dumps({"scan": path, "Patient": who}) for path, who in rows), name="list.jsonl")
    assert records(listed, path_column="scan", group_by="patient") == [
        ("Zoë B", ["2/2.png", "cat/3.png"]),
        ("7", ["cat/0.png", "hound/1.png"]),
    ]


@pytest.mark.parametrize(
    ("lines", "group_by", "cause"),
    [
        (["path,who", "a.png,ann", "./a.png,bo"], "who", "'a.png' under two people, 'ann' and 'bo'"),
        (["path,who", "a.png,ann", "b.png,"], "who", "'b.png' belongs to nobody"),
        (["path,who", "a.png,ann", "b.png,\u200b"], "who", "'b.png' belongs to nobody"),
        (["path,who", "a.png,ann", "b.png,NA"], "who", "'b.png' belongs to nobody"),
        (["path,label", "a.png,cat", "b.png,cat, old"], None, "row 1 of .* wrong number of cells"),
        (["path,who", "a.png,ann"], "patient", "no column 'patient'"),
        (["scan,who", "a.png,ann"], None, "no column 'path'.* --path-column"),
        (["path,who", ",ann"], None, "no row .* has a path"),
        (["path", "a.png"], "folder", "belongs to nobody"),
        (["path", "ann/a.png", "../photos/ann/b.png"], "folder", "is outside the folder"),
        (["path,folder", "x/a.png,ann", "y/b.png,ann"], "folder", "rename that column"),
    ],
)
def test_a_table_that_leaves_its_records_in_doubt_is_refused(table, lines, group_by, cause):
    with pytest.raises(ValueError, match=cause):
        records(table(*lines), group_by=group_by)


def test_a_column_called_folder_may_repeat_the_first_folder(table, capsys):
    listed = table("path,folder", "ann/a.png,ann", ",bo", "ann/b.png,ann")
    assert records(listed, group_by="folder") == [("ann", ["ann/a.png", "ann/b.png"])]
    warnings = capsys.readouterr().err
    assert "1 of 3 rows" in warnings
    assert "counts as one person" in warnings


def test_labels_stay_with_their_files(table):
    listed = table("path,finding", "b.png,cat|dog", ",cat", "a.png,", "b.png,cat|dog", "c.png,dog")
    names = open_images(listed, label_column="finding").class_names()
    assert class_folders.truth(names, ["cat", "dog"], multi_label=True).tolist() == [[1, 1], [0, 0], [0, 1]]
    with pytest.raises(ValueError, match="is empty"):
        class_folders.truth(names[1:], ["cat", "dog"], multi_label=False)
    with pytest.raises(ValueError, match="under two labels"):
        open_images(table("path,label", "a.png,cat", "a.png,dog")).class_names()


@pytest.mark.parametrize("options", [{"path_column": "a"}, {"label_column": "a"}, {"group_by": "a"}])
def test_a_folder_has_no_columns(photos, options):
    with pytest.raises(ValueError, match="a table"):
        open_images(photos, **options)


def test_evaluate_scores_a_table_against_its_own_labels(run_command, shallow_vit, photos, table, tmp_path):
    rows = tta_jax.predict_folder(shutil.make_archive(tmp_path / "all", "gztar", photos), model=shallow_vit)
    wrong = {row.path: "cat" if row.label != "cat" else "hound" for row in rows[:3]}
    listed = table("finding,scan", *(f'"{wrong.get(row.path, row.label)}",{row.path}' for row in rows[::-1]))
    options = ["--path-column", "scan", "--label-column", "finding", "--model", shallow_vit, "--json"]
    found = run_command(main, "evaluate", listed, *options).json
    assert (found["records"], found["score"]) == (10, 0.7)
