import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import accounting
from _dp_io.privacy_record import PrivacyRecord, Shuffled

PLAIN = PrivacyRecord(
    epsilon=8.0, delta=0.0, adjacency="replace_one", unit="row", mechanism={"name": "cap"}, not_covered=("x",)
)
SHUFFLED = dataclasses.replace(PLAIN, shuffled=Shuffled(epsilon=2.1885611, delta=1e-6))


def page(record, folder):
    release = folder / "release.safetensors"
    save_file({"vectors": np.zeros((1, 2), np.float32)}, release, {"privacy": json.dumps(record.to_dict())})
    return " ".join(accounting.explain(release).split())


def test_it_is_stored_by_name_and_only_when_set(tmp_path):
    assert "shuffled" not in PLAIN.to_dict()
    assert SHUFFLED.to_dict() == PLAIN.to_dict() | {"shuffled": {"epsilon": 2.1885611, "delta": 1e-6}}
    SHUFFLED.write(tmp_path)
    assert PrivacyRecord.read(tmp_path) == SHUFFLED
    assert isinstance(PrivacyRecord.read(tmp_path).shuffled, Shuffled)


@pytest.mark.parametrize(
    "changes",
    [
        *({"shuffled": value} for value in (None, 2.0, "low", [2.0, 1e-6], {}, {"epsilon": 2.0})),
        *({"shuffled": {"epsilon": value, "delta": 1e-6}} for value in (-1, 8.1, float("nan"), None, "2")),
        *({"shuffled": {"epsilon": 2.0, "delta": value}} for value in (0, 1, None)),
        {"delta": 1e-6},
        {"private": False},
    ],
)
def test_a_damaged_one_is_refused_by_name(tmp_path, changes):
    with pytest.raises(ValueError, match=r"^the privacy record of \S*sent is damaged"):
        PrivacyRecord.from_dict(SHUFFLED.to_dict() | changes, source=tmp_path / "sent")


def test_the_summary_gives_it_rounded_up_after_the_rows_own_epsilon():
    assert SHUFFLED.summary() == (
        f"{PLAIN.summary()} Shuffled, while the order stays secret: epsilon 2.18857, delta 1e-06."
    )


def test_the_statement_keeps_the_rows_own_figures_and_adds_the_assumptions(tmp_path):
    plain = page(PLAIN, tmp_path)
    before, _, added = page(SHUFFLED, tmp_path).partition("What shuffling adds")
    assert plain.startswith(before)
    assert "huffl" not in plain.replace(str(tmp_path), "")
    for part in (
        "epsilon 2.18857, delta 1e-06, where a row on its own has epsilon 8",
        "at most 90% of the time",
        "the order is secret",
        "no ids, original order or unshuffled labels",
        "the same mechanism",
        "each person has one row",
        "the other rows' noise is secret",
        "this release only",
        "a ledger is still charged the row's own epsilon of 8",
    ):
        assert part in added


def test_randomised_response_is_described_and_gets_the_odds_of_any_mechanism(tmp_path):
    text = page(dataclasses.replace(PLAIN, epsilon=2.0, mechanism={"name": "response"}), tmp_path)
    for part in "The mechanism is randomised response", "epsilon 2, delta 0, per row", "at most 88.1% ":
        assert part in text
    assert "randomised response" not in page(PLAIN, tmp_path)
