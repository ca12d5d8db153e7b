import pytest

from _dp_io.tables import reading
from nvdp_jax._columns import label_columns


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "a"], "two or more classes"),
        (["a", "b", "c"], "looks like ids"),
        ([str(row // 2) for row in range(1, 99)], "looks like ids"),
    ],
)
def test_ids_and_a_single_class_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        label_columns.task_of(labels, column="label", name=None)


@pytest.mark.parametrize("labels", [["b", "a"], ["1.0", "0.0"] * 2, [str(row % 77) for row in range(400)]])
def test_classes_are_accepted(labels):
    assert label_columns.task_of(labels, column="label", name=None).labels == tuple(sorted(set(labels)))


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        (["Good.", "Good."], "'good' and 'Good.' look alike"),
        (["1.0", "1.0"], "'1' and '1.0' look alike"),
        (["Total"], "only one row, such as 'Total'"),
    ],
)
def test_likely_slips_among_the_labels_are_pointed_out(capsys, extra, warning):
    label_columns.task_of(["good", "1"] * 2 + extra, column="label", name=None)
    (line,) = capsys.readouterr().err.splitlines()
    assert warning in line


def test_scores_are_read_through_a_spreadsheets_number_formats():
    scores = {
        **dict.fromkeys(["1,200.5", "1.200,5", "1 200,5", "1\u202f200,5", "1'200.5"], 1200.5),
        **{"1,200,000": 1.2e6, "1.200": 1.2, "(0.5)": -0.5, "0,5-": -0.5, "(1,200.5)": -1200.5},
        **dict.fromkeys(["1,20.5", "3 4", "1.200.5"]),
    }
    table = reading.read([{"score": cell} for cell in scores])
    task = label_columns.task_of(list(scores), column="score", name=None)
    assert (task.low, task.high) == (-1200.5, 1.2e6)
    assert label_columns.read(table, "score", task) == list(scores.values())
    with pytest.raises(ValueError, match="could mark decimals or thousands"):
        label_columns.task_of(["1,200", "1,200.5", "3.5"], column="score", name=None)
