import numpy as np
import pytest
from sklearn import metrics

from nvdp_jax import _tasks
from nvdp_jax._columns import label_columns
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._tasks import Classes, Scores


@pytest.mark.parametrize("labels", ["01", "abcd"])
def test_class_metrics_agree_with_scikit_learn(labels):
    random = np.random.default_rng(0)
    truth, predicted = random.choice([*labels], 50).tolist(), random.choice([*labels[:3]], 50).tolist()
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "macro_f1": metrics.f1_score(truth, predicted, average="macro"),
    }
    if len(labels) == 2:
        expected["f1"] = metrics.f1_score(truth, predicted, pos_label="1")
    assert _tasks.class_metrics(truth, predicted, labels) == pytest.approx(expected)


def test_correlations():
    found = _tasks.score_metrics([0, 1, 2, 3], [0, 1, 2, 30])
    assert found == pytest.approx({"pearson": 45.5 / np.sqrt(5 * 632.75), "spearman": 1})
    assert _tasks.score_metrics([0, 1], [2, 2]) == {"pearson": 0, "spearman": 0}


@pytest.mark.parametrize(
    ("cells", "name", "expected"),
    [
        (["1", "0", None, "1"], None, Classes(("0", "1"))),
        (["1.0", "2.0", "1.0"], None, Classes(("1.0", "2.0"))),
        (["0.5", "1.5", "0.5"], "classification", Classes(("0.5", "1.5"))),
        (["0.5", "1.5", "NA", None], None, Scores(0.5, 1.5, 1, 0.5)),
        (["0,500", "1,500"], None, Scores(0.5, 1.5, 1, 0.5)),
        (["1", "3"], "regression", Scores(1, 3, 2, 1)),
    ],
)
def test_the_labels_set_the_task(cells, name, expected):
    assert label_columns.task_of(cells, column="y", name=name) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["1,200", "950", "3,400"], "decimals or thousands"), (["a", "a"], "two or more"), ([*"123"], "--task")],
)
def test_ambiguous_labels_are_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        label_columns.task_of(cells, column="y", name=None)


@pytest.mark.parametrize("cell", ["nan", "inf", "1e300", "good", None])
def test_what_is_no_usable_number_is_a_missing_score(cell):
    assert Scores.parse(cell) is None


@pytest.mark.parametrize(
    ("epsilon", "outputs", "dim"), [(16, 2, 8), (16, 20, 19), (16, 384, 32), (1, 384, 8)]
)
def test_the_default_length_grows_with_the_task_as_far_as_epsilon_carries(epsilon, outputs, dim):
    assert Mechanism.calibrate("cap", epsilon, delta=0, slots=None, dim=None, outputs=outputs).dim == dim


@pytest.mark.parametrize("cell", ["-1.5", "-1,5", "\u22121.5", "\uff0d\uff11\uff0e\uff15", "-15e-1"])
def test_a_score_is_read_as_people_type_it(cell):
    assert Scores.parse(cell) == -1.5
