"""The privacy rules of `release --shuffle`."""

import numpy as np
import pytest
from scipy import stats

import accounting
from _dp_io.tables import reading
from accounting._shared import LedgerOptions
from nvdp_jax import Model, Release
from nvdp_jax._columns.id_columns import IdOptions
from nvdp_jax._privacy import releasing

pytestmark = pytest.mark.usefixtures("_workplace")


def test_the_whole_file_gets_one_secret_order_and_each_row_keeps_its_label(monkeypatch):
    monkeypatch.setattr(releasing, "_VALUES_PER_DRAW", 400)
    model, angles = Model.load("model_v2_projection"), np.linspace(0, 1, 1000)
    vectors = np.pad(np.stack([np.cos(angles), np.sin(angles)], axis=1), ((0, 0), (0, 4)))
    labels = {"labels": np.arange(1000) % 3, "classes": [0, 1, 2], "label_epsilon": 50}
    in_order = [row.tobytes() for row in np.asarray(model.release(vectors, no_privacy=True).sample.z)]
    orders = []
    for _ in range(2):
        release = model.release(vectors, no_privacy=True, shuffle=True, **labels)
        orders.append(np.array([in_order.index(row.tobytes()) for row in np.asarray(release.sample.z)]))
        assert sorted(orders[-1]) == [*range(1000)]
        assert (release.labels == orders[-1] % 3).all()
        assert abs(stats.spearmanr(orders[-1], range(1000)).statistic) < 0.17  # five deviations
    assert np.mean(orders[0] == orders[1]) < 0.02


def test_the_files_epsilon_counts_the_labels_and_the_ledger_pays_the_rows_own(tickets):
    columns = tickets(3000) | {"id": np.arange(3000)}
    ledger = {"ledger": "book", "budget": 7, "id_column": "id"}
    model = Model.load("model_v2_tasks")
    model.release(columns, label_epsilon=1, shuffle=True, shuffle_delta=1e-5, **ledger).save("r")
    privacy = Release.load("r").privacy
    assert (privacy.epsilon, privacy.delta) == (4, 0)
    assert privacy.shuffled == (accounting.shuffled_epsilon(4, records=3000, delta=1e-5), 1e-5)
    assert privacy.shuffled.epsilon < 1.5
    with pytest.raises(ValueError, match="budget"):
        model.release(columns, label_epsilon=0.5, shuffle=True, **ledger)


@pytest.mark.parametrize(
    "options",
    [
        {"group_by": "pairs", "max_rows": 2},
        {"group_by": "pairs"},
        {"group_by": "id", "max_rows": 2},
        {"id_column": "pairs", "ledger": "book", "budget": 9},
        {"insecure_seed": 0},
        {"no_privacy": True},
    ],
)
def test_there_is_no_figure_without_one_private_row_for_each_record(tickets, options):
    columns = tickets(50) | {"id": np.arange(50), "pairs": np.arange(50) // 2}
    release = Model.load("model_v2_tasks").release(columns, shuffle=True, **options)
    assert (release.shuffled, release.privacy.shuffled) == (True, None)


def test_a_clip_that_a_ledger_charges_twice_is_a_record_with_several_rows():
    ledger = LedgerOptions(ledger="book", budget=9, budget_delta=None, skip_spent=False, copies=None)
    options = IdOptions(ledger, id_column=None, group_by=None, max_rows=None)
    for second, one_row_each in ("b.wav", True), ("./a.wav", False):
        table = reading.read({"audio": ["a.wav", second]})
        assert options.one_row_each(table, ["audio"], kind="clip") == one_row_each


def test_there_is_no_figure_for_a_mechanism_with_a_delta(capsys):
    assert Model.load("model_v1_nvib").release("reviews.csv", shuffle=True).privacy.shuffled is None
    assert "delta is not 0" in capsys.readouterr().err
