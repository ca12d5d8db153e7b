"""Lists, arrays and typed labels, as programs hold them."""

import numpy as np
import pandas as pd
import pytest

import nvdp_jax
from _dp_io.tables import reading
from nvdp_jax import Model
from nvdp_jax._columns import label_columns, training_table
from nvdp_jax._columns.input_columns import Named
from nvdp_jax._tasks import Classes

pytestmark = pytest.mark.usefixtures("_workplace")


def test_one_row_of_a_list_cannot_decide_whether_the_others_are_pairs():
    def read(rows):
        options = {"named": Named(), "label_column": "label", "task_agnostic": False}
        return training_table.read(rows, "bert", labels=[0, 1, 0], **options)

    with_gap = read([("a", "b"), None, ("c", "d")])
    assert with_gap.texts(["sentence1", "sentence2"]) == [("a", "b"), None, ("c", "d")]
    for mixed in [("a", "b"), ("c", "d"), "e"], ["a", "b", ("c", "d")]:
        with pytest.raises(ValueError, match="all pairs or all single texts"):
            read(mixed)


def test_a_row_that_is_no_pair_keeps_its_slot():
    model, pair = Model.load("model_v1_scores"), ("the 0", "poor")
    [score] = model.classify(np.array([pair]))
    assert model.classify([pair, None, "poor", pair]) == [score, None, None, score]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array([False, True]), [False, True]),
        (pd.Series([False, True]), ["FALSE", "TRUE"]),
        (["False", "True"], ["false", "true"]),
        (np.array([0.0, 1.0]), np.array([0.0, 1.0])),
    ],
)
def test_truth_values_and_whole_numbers_find_their_declared_class(capsys, labels, classes):
    np.save("two.npy", np.eye(2, 6))
    model = Model.load("model_v2_projection")
    release = model.release("two.npy", labels=labels, classes=classes, label_epsilon=50)
    assert release.labels.tolist() == [0, 1]
    assert "does not know" not in capsys.readouterr().err


def test_numbers_that_are_text_keep_their_spelling():
    table = reading.read({"code": ["250.0", "250", 250.0]})
    assert label_columns.read(table, "code", Classes(("250", "251"))) == ["250.0", "250", "250"]


def test_label_columns_find_their_tasks_whatever_their_case_and_order(tickets):
    columns, model = tickets(40), Model.load("model_v2_tasks")

    def released(*names):
        return model.release(columns, label_column=names, label_epsilon=100).labels

    np.testing.assert_array_equal(released("Urgent", "TOPIC"), released("topic", "urgent"))
    np.testing.assert_array_equal(released("Urgent"), columns["urgent"] == "yes")


@pytest.mark.parametrize(
    ("score_range", "message"), [(None, "column 'b' has no --class"), ((0, 1), "for one column of scores")]
)
def test_private_training_on_several_columns_says_that_it_takes_only_classes(score_range, message):
    options = {"label_column": ["a", "b"], "classes": ["a=0", "a=1"], "score_range": score_range}
    with pytest.raises(ValueError, match=message):
        nvdp_jax.train("reviews.csv", release_epsilon=1, train_epsilon=1, **options)


def test_arguments_of_the_wrong_kind_are_named():
    model = Model.load("model_v2_tasks")
    with pytest.raises(ValueError, match=r"model\.receiver"):
        nvdp_jax.count(model.release(np.eye(6)), model)
    with pytest.raises(ValueError, match="must be a list"):
        nvdp_jax.preview(np.eye(6), labels=[0, 1] * 3, epsilons=4)
