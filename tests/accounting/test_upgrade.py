"""Ledgers whose ids were stored with invisible characters.

The release that wrote version 1 made `ledger_v1_spellings.sqlite`, with a budget of 12 a person. A number
after a name stands for an invisible character, and `ledger_v2.sqlite` is the same ledger after an upgrade.

| Run | Cost | People |
|---|---|---|
| 1 | A sum with noise 4 | ann, ann1, bob1, cy1, dee1, eve, fay1, hal; bob1, dee1, eve, fay1 have files |
| 2 | 1 | dee, eve1 and gil, whom `--copies same` joined to dee1, eve and fay1 |
| 3 | 2 | bob, fay, ivy, and an id of one invisible character; from here on, by the column who1 |
| 4 | 7 | cy, ivy1, and an id of another invisible character |
| 5 | 4 | ivy2. It skipped joe1, who could not afford four uses, but noted his file |
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import accounting
from _dp_io.privacy_record import PrivacyRecord
from accounting._cli import main
from accounting._epsilon.costs import Cost, Price
from accounting._ledger.charging import LedgerOptions

ONCE, TWICE = (accounting.epsilon(4.0, delta=1e-6, uses=uses) for uses in (1, 2))
SPENT = {
    "ann": TWICE,  # both spellings were in one sum, which costs more than two separate runs
    "bob": ONCE + 2,
    "cy": ONCE + 7,
    "dee": ONCE + 1,
    "eve": ONCE + 1,
    "fay": ONCE + 1 + 2,
    "gil": ONCE + 1 + 2,
    "hal": ONCE,
    "ivy": 2 + 7 + 4,
    "": 2 + 7,
}
RECORD = PrivacyRecord(
    epsilon=1.0, delta=0.0, adjacency="replace_one", unit="row", mechanism={}, not_covered=()
)


@pytest.fixture(params=["ledger_v1_spellings.sqlite", "ledger_v2.sqlite"])
def path(request, tmp_path):
    return Path(shutil.copy(Path(__file__).parent / request.param, tmp_path))


def admit(path, people, epsilon, *, files=(), id_column=None, **options):
    run = {"command": "release", "unit": "person", "price": Price(Cost(epsilon=epsilon)), "delta": 0}
    return LedgerOptions(ledger=path, **options).admit(people, files=files, id_column=id_column, **run)


def spending(path, mark=""):
    return {name: accounting.ledger_state(path, record=name + mark)["epsilon"] for name in SPENT}


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_the_spending_of_all_spellings_adds_up_and_reading_writes_nothing(path, monkeypatch, run_command):
    def read_only(address, **options):  # permissions would not bind root
        return connect(address.replace("mode=rw", "mode=ro"), **options)

    connect, before = sqlite3.connect, path.read_bytes()
    monkeypatch.setattr(sqlite3, "connect", read_only)
    assert spending(path) == spending(path, "\ufe0f") == pytest.approx(SPENT)
    shown = run_command(main, "ledger", path).out
    assert "People charged: 9. The most one has spent is epsilon 13." in shown
    assert "over the budget: 1" in shown
    with pytest.raises(PermissionError, match="must be writable"):
        admit(path, ["hal"], 1)
    assert path.read_bytes() == before


def test_a_run_is_held_to_the_joined_budgets_and_only_its_charge_changes_the_file(path):
    before = path.read_bytes()
    with pytest.raises(ValueError, match="'ivy' would reach epsilon 14"):
        admit(path, ["ivy"], 1)
    made = admit(path, ["ann", "cy", "dee", "gil", "ivy", ""], 4, skip_spent=True)
    assert (made.admitted, path.read_bytes()) == ([True, False, True, True, False, False], before)
    made.charge(RECORD)
    charged = {"ann", "dee", "fay", "gil"}
    assert spending(path) == pytest.approx({name: SPENT[name] + 4 * (name in charged) for name in SPENT})


def test_files_and_the_column_of_ids_are_known_under_their_new_spellings(path, tmp_path):
    (scan := tmp_path / "scan").write_text("scan-b")
    for column in ("who", "who\ufe0f"):
        assert admit(path, ["bob"], 1, files=[("bob", scan)], id_column=column).admitted == [True]
    with pytest.raises(ValueError, match="by the column 'who', not 'visit'"):
        admit(path, ["bob"], 1, id_column="visit")
    with pytest.raises(ValueError, match="by the column 'who', not ''"):
        admit(path, ["bob"], 1, id_column="\ufe0f")
    with pytest.raises(ValueError, match="'robert' is a copy"):
        admit(path, ["robert"], 1, files=[("robert", scan)])
    admit(path, ["robert"], 1, files=[("robert", scan)], copies="same").charge(RECORD)
    assert spending(path)["bob"] == pytest.approx(SPENT["bob"] + 1)


def test_the_file_of_a_person_who_was_never_charged_is_still_theirs(path, tmp_path):
    (scan := tmp_path / "scan").write_text("scan-j")
    assert admit(path, ["joe"], 12, files=[("joe", scan)]).admitted == [True]
    with pytest.raises(ValueError, match="'eve' is a copy"):
        admit(path, ["eve"], 1, files=[("eve", scan)])


def test_whatever_is_written_has_a_version_that_the_first_release_refuses(path, tmp_path):
    admit(path, ["ann"], 1).charge(RECORD)
    admit(tmp_path / "new", ["ann"], 1, budget=1)
    for written in (path, tmp_path / "new"):
        assert execute(written, "PRAGMA user_version") == [(2,)]


def test_changing_the_version_by_hand_cannot_skip_the_upgrade(path):
    ((version,),) = execute(path, "PRAGMA user_version")
    execute(path, f"PRAGMA user_version = {3 - version}")
    with pytest.raises(ValueError, match="damaged or was edited"):
        accounting.ledger_state(path)
