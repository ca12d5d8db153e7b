import collections
import hashlib
import json
import math
import multiprocessing
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accounting
from _dp_io import record_ids
from _dp_io.privacy_record import PrivacyRecord
from accounting._cli import main
from accounting._epsilon import finite_tail
from accounting._epsilon.costs import Cost, Price
from accounting._ledger import store
from accounting._ledger.charging import LedgerOptions

STORED = Path(__file__).parent / "ledger_v1.sqlite"
NIGHT = Price.of_sums(2 / finite_tail.mu_of(10, 1e-6))  # as `dp-tta adapt --epsilon 10` calibrates it
RECORD = PrivacyRecord(
    epsilon=1.0, delta=0.0, adjacency="replace_one", unit="row", mechanism={}, not_covered=()
)
SEEDED = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def admit(path, records, price=NIGHT, *, unit="image", delta=1e-6, files=(), **options):
    options = LedgerOptions(ledger=path, **options)
    return options.admit(records, command="adapt", unit=unit, price=price, delta=delta, files=files)


def pure(epsilon, delta=0.0):
    return Price(Cost(epsilon=epsilon, delta=delta))


def spent(path, record=None):
    return accounting.ledger_state(path, record=record)["epsilon"]


def exact_delta(epsilon, mu):
    epsilon, mu = mpmath.mpf(epsilon), mpmath.mpf(mu)
    return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a ledger?.db"


def test_thirty_nights_at_10_spend_98_5_and_leave_no_room_for_another(path):
    budget = accounting.epsilon(
        accounting.noise_multiplier(10, delta=1e-6), delta=1e-6, uses=30, independent=True
    )
    for night in range(30):
        admit(path, [f"{i}.png" for i in range(night + 1)], budget=budget).charge(RECORD)
    assert (round(spent(path, "0.png"), 1), spent(path, "29.png")) == (98.5, pytest.approx(10))
    assert spent(path) == spent(path, "0.png")
    with pytest.raises(ValueError, match=r"1 of 2 images cannot afford .*'0\.png'.* --skip-spent"):
        admit(path, ["1.png", "0.png"])
    assert admit(path, ["1.png", "0.png", None], skip_spent=True).admitted == [True, False, False]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_uses_within_one_adaptation_add_their_mu_and_those_of_a_release_its_square(path):
    four = NIGHT.cost(4)
    assert round(Cost(four.mu_squared).epsilon_at(1e-6), 1) == 61.7
    assert four.epsilon_at(1e-6) == math.inf  # so long a shift passes the end of the noise's tail
    admit(path, ["twice", "once", "twice"], Price.of_sums(4.0), budget=20).charge(RECORD)
    admit(path, ["rows"] * 2, Price(Cost(mu_squared=0.25))).charge(RECORD)
    for name, uses, independent in ("once", 1, False), ("twice", 2, False), ("rows", 2, True):
        expected = accounting.epsilon(4.0, delta=1e-6, uses=uses, independent=independent)
        assert spent(path, name) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("price", "runs", "budget", "delta"),
    [
        (NIGHT, 1, 10, 1e-6),
        (pure(0.1), 3, 0.3, 1e-6),
        (pure(10 / 7), 7, 10, 1e-6),
        (pure(1, 1e-5), 3, 9, 3e-5),
    ],
)
def test_a_budget_can_be_spent_exactly_and_no_further(path, price, runs, budget, delta):
    for _ in range(runs):
        admit(path, ["a"], price, budget=budget, budget_delta=delta).charge(RECORD)
    assert spent(path) <= budget * (1 + 1e-12)
    with pytest.raises(ValueError, match="cannot afford"):
        admit(path, ["a"], price)
    with pytest.raises(ValueError, match="cannot afford"):
        admit(path, ["a"], pure(budget * 1e-7, delta / 1000))


PRICES = st.one_of(
    st.floats(1.5, 20).map(Price.of_sums),
    st.floats(0.01, 2).map(lambda mu_squared: Price(Cost(mu_squared))),
    st.builds(pure, st.floats(0.01, 4), st.sampled_from([0.0, 4e-7])),
)


@SEEDED
@given(st.lists(st.tuples(PRICES, st.lists(st.sampled_from("abc"), max_size=4)), min_size=1, max_size=7))
def test_any_runs_are_admitted_and_totalled_as_exact_arithmetic_says(runs):
    def within(total, epsilon):
        mu_squared, added, delta = total
        left = epsilon - added
        return left >= 0 and delta + (exact_delta(left, mpmath.sqrt(mu_squared)) if mu_squared else 0) <= 1e-6

    totals = collections.defaultdict(lambda: np.array([mpmath.mpf(0)] * 3))
    with tempfile.TemporaryDirectory() as folder, mpmath.workdps(50):
        path = Path(folder, "ledger")
        for price, records in runs:
            expected = {}
            for name, uses in collections.Counter(records).items():
                cost = uses * np.array([*map(mpmath.mpf, price.once)])
                if price.summed:
                    cost[0] *= uses
                    cost[2] = 2 * mpmath.ncdf(mpmath.sqrt(cost[0]) - 11.3) + 2**49 * mpmath.ncdf(-11.3)
                expected[name] = bool(within(totals[name] + cost, 9.87654))
                totals[name] = totals[name] + cost * expected[name]
            made = admit(path, records, price, budget=9.87654, skip_spent=True)
            assert made.admitted == [expected[name] for name in records]
            made.charge(RECORD)
        for name, total in totals.items():
            if total.any():
                assert within(total, spent(path, name))
                assert not within(total, spent(path, name) * (1 - 1e-9))


@SEEDED
@given(st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=30), st.integers(1, 99))
def test_sums_and_products_are_rounded_up(parts, uses):
    total = Cost()
    for part in parts:
        total = total.plus(Cost(part, part, part).times(uses))
    assert all(0 <= Fraction(found) / (uses * sum(map(Fraction, parts))) - 1 < 1e-13 for found in total)


def test_a_mix_is_never_below_the_tight_composition(path):
    admit(path, ["a"], Price.of_sums(2.0), budget=20).charge(RECORD)
    admit(path, ["a", "a"], pure(1.5)).charge(RECORD)
    parts = [accounting.GaussianSums(noise_multiplier=2.0), accounting.PureReleases(epsilon=1.5, uses=2)]
    tight = accounting.composed_epsilon(parts, delta=1e-6, adjacency="replace_one")
    assert tight <= spent(path) < tight + 0.2


def test_delta_that_is_used_up_is_not_there_for_the_gaussian_curve(path):
    admit(path, ["a"], pure(1, 9e-7), budget=11.1).charge(RECORD)
    assert admit(path, ["a", "b"], skip_spent=True).admitted == [False, True]


def test_starting_a_ledger_never_replaces_one_that_appeared_meanwhile(path):
    with store.started(path, store.Settings("image", 10, 1e-6)):
        admit(path, ["a"], budget=10).charge(RECORD)
    assert spent(path, "a") == pytest.approx(10)


def test_ids_that_only_look_different_are_one():
    same = [
        "José Ruiz/1.png",
        " Jose\u0301  Ruiz /1.png\t",
        "\ufeffJosé\u00a0Ruiz/\uff11.png",
        "Jose\u200b\u0301 Ruiz/1.png",
    ]
    assert {record_ids.canonical(name) for name in same} == {"José Ruiz/1.png"}
    assert (
        len({record_ids.canonical(name) for name in ("a", "A", "a b", "ab", "a/b", "\udcff", "\udcfe")}) == 7
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 30}, "has a budget of 20.0, not 30.0"),
        ({"budget_delta": 1e-5}, "has a delta of 1e-06, not 1e-05"),
        ({"unit": "person"}, "counts each image, and this run each person"),
        ({"price": pure(21), "skip_spent": True}, "alone costs epsilon 21"),
        ({"price": pure(1, 1e-5)}, "a delta of 1e-05 where 1e-06 is allowed"),
        ({"budget": math.nan}, "--budget must be a finite"),
        ({"copies": "yes"}, "same or distinct"),
    ],
)
def test_other_terms_are_refused_and_change_nothing(path, options, cause):
    admit(path, ["a"], budget=20).charge(RECORD)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        admit(path, ["b"], **options)
    assert path.read_bytes() == before


def test_a_run_at_another_delta_is_charged_at_the_ledgers(path):
    price = Price.of_sums(accounting.noise_multiplier(3, delta=1e-3))
    admit(path, ["a"], price, delta=1e-3, budget=9, budget_delta=1e-8).charge(RECORD)
    assert spent(path) == pytest.approx(
        accounting.epsilon(accounting.noise_multiplier(3, delta=1e-3), delta=1e-8)
    )


def test_without_a_ledger_every_id_is_admitted_and_a_charge_changes_nothing(tmp_path):
    admission = admit(None, ["a", None, "a"], files=[("a", tmp_path / "missing")])
    assert admission.admitted == [True, False, True]
    assert admission.charge(RECORD) is RECORD


def test_a_ledger_refuses_a_run_without_a_guarantee(path):
    with pytest.raises(ValueError, match="no guarantee"):
        admit(path, ["a"], None, budget=10)
    assert not path.exists()


def test_only_a_budget_starts_a_ledger_and_only_a_charge_spends(path):
    with pytest.raises(FileNotFoundError, match="give --budget"):
        admit(path, ["a"])
    with pytest.raises(ValueError, match="alone costs"):
        admit(path, ["a"], budget=5)
    assert not list(path.parent.iterdir())
    first, second = admit(path, ["a"], budget=10), admit(path, ["a", "b"])
    assert accounting.ledger_state(path)["records"] == 0
    first.charge(RECORD)
    with pytest.raises(ValueError, match="changed while this run worked"):
        second.charge(RECORD)
    assert accounting.ledger_state(path)["records"] == 1


def test_copies_stop_a_run_until_they_are_settled(path, tmp_path):
    def run(contents, **options):
        for name, content in contents.items():
            (tmp_path / name).write_text(content)
        files = [(name, tmp_path / name) for name in contents]
        return admit(path, list(contents), Price.of_sums(8.0), files=files, budget=20, **options).charge(
            RECORD
        )

    def cost_of(*uses):
        return pytest.approx(accounting.epsilon(8.0 / math.hypot(*uses), delta=1e-6))

    with pytest.raises(ValueError, match=r"'b' is a copy .* under 'a'"):
        run({"a": "1", "b": "1"})
    run({"a": "1", "b": "2", "empty": "", "void": ""})
    with pytest.raises(ValueError, match=r"'c' is a copy .* under 'a' .*--copies same"):
        run({"c": "1"})
    run({"c": "1"}, copies="same")
    run({"a": "1", "c": "1"})
    assert spent(path, "a") == spent(path, "c") == cost_of(1, 1, 2)
    run({"d": "2"}, copies="distinct")
    run({"d": "2"})
    assert (spent(path, "b"), spent(path, "d")) == (cost_of(1), cost_of(1, 1))
    run({"b": "1"}, copies="same")  # both have a past, and they shared the first run
    assert spent(path, "b") == spent(path, "c") == cost_of(2, 1, 2, 1)


def race(path, barrier, results):
    for turn in range(8):
        try:
            barrier.wait()
            made = admit(path.with_name(str(turn)), [str(i) for i in range(2000)], budget=10)
            barrier.wait()
            results.put((turn, made.charge(RECORD).run_id and "won"))
        except Exception as error:
            results.put((turn, "lost" if "cannot afford" in str(error) else repr(error)))


def test_two_processes_cannot_both_spend_the_last_of_a_budget(path):
    # A new interpreter, since forking one that runs JAX is unsafe. The two also race to start each ledger.

    done = subprocess.run([sys.executable, __file__, path], capture_output=True, check=True)
    assert json.loads(done.stdout) == [[turn, end] for turn in range(8) for end in ("lost", "won")]
    for turn in range(8):
        assert len(accounting.ledger_state(path.with_name(str(turn)))["runs"]) == 1


def edit(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(statement)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: path.write_bytes(b""), "is not a dp-jax ledger"),
        (lambda path: path.write_text("id,epsilon\n" * 99), "is not a dp-jax ledger"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "damaged"),
        (edit("PRAGMA application_id = 0"), "is not a dp-jax ledger"),
        (edit("PRAGMA user_version = 3"), "format version 3"),
        (edit("UPDATE histories SET mu_squared = 0"), "damaged"),
        (edit("UPDATE settings SET budget = 1e9"), "damaged"),
        (edit("DELETE FROM records WHERE id = 'ann'"), "damaged"),
        (edit("DELETE FROM aliases"), "damaged"),
        (edit("DROP TABLE files"), "no such table"),
    ],
)
def test_a_wrong_or_damaged_ledger_is_refused_by_name_and_left_alone(run_command, path, damage, cause):
    damage(Path(shutil.copy(STORED, path)))
    outcome = run_command(main, "ledger", path)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert str(path) in outcome.err
    assert cause in outcome.err
    if path.exists():
        before = path.read_bytes()
        with pytest.raises((ValueError, OSError), match=cause):
            admit(path, ["ann"], unit="person", budget=30)
        assert path.read_bytes() == before


def test_a_changed_byte_is_refused_or_changes_nothing(path):
    def state():
        return [accounting.ledger_state(path, record=name) for name in (None, "anne")]

    whole = Path(shutil.copy(STORED, path)).read_bytes()
    expected, refused, random = state(), [], np.random.default_rng(0)
    for place in random.choice(np.flatnonzero(np.frombuffer(whole, np.uint8)), 400, replace=False):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << random.integers(8)]) + whole[place + 1 :])
        try:
            assert state() == expected
        except (ValueError, OSError) as error:
            refused.append(str(path) in str(error))
    assert len(refused) > 200
    assert all(refused)


def test_a_version_1_ledger_keeps_its_meaning(run_command, path, tmp_path):
    """Ann and Bob were adapted to at noise 2. Then Ann, renamed Anne, was released at a pure 3."""
    shutil.copy(STORED, path)
    state, night = run_command(main, "ledger", path, "--json").json, 4.8865541
    assert (state["unit"], state["budget"], state["delta"], state["records"]) == ("person", 12, 1e-6, 2)
    assert state["spent"] == [{"up_to": 6, "records": 1}, {"up_to": 9, "records": 1}]
    assert [(run["command"], run["records"], run["epsilon"]) for run in state["runs"]] == [
        ("adapt", 2, pytest.approx(night)),
        ("release", 1, 3),
    ]
    assert "anne has spent epsilon 7.88656." in run_command(main, "ledger", path, "--id", "anne").out
    assert "charged no person with the id 'eve'" in run_command(main, "ledger", path, "--id", "eve").err
    assert admit(path, ["anne", "bob"], pure(5), unit="person", skip_spent=True).admitted == [False, True]
    (tmp_path / "scan").write_text("Bob's scan")
    with pytest.raises(ValueError, match="under 'bob'"):
        admit(path, ["eve"], pure(1), unit="person", files=[("eve", tmp_path / "scan")])
    assert hashlib.sha256(b"Bob's scan").hexdigest()[:32].encode() in STORED.read_bytes()

    assert "over the budget: 1" in run_command(main, "ledger", path, "--set-budget", 5).out
    assert run_command(main, "ledger", path, "--set-budget", 13, "--json").json["epsilon"] == state["epsilon"]
    assert admit(path, ["anne"], pure(5), unit="person").admitted == [True]
    assert run_command(main, "ledger", path, "--set-delta", 1e-9, "--json").json["epsilon"] > night + 4


def test_the_command_and_a_ledger_need_neither_jax_nor_dp_accounting():
    program = (
        "import sys, accounting._cli, _dp_io.hub; accounting.ledger_state(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", program, STORED], capture_output=True, check=True).stdout
    assert not {b"jax", b"dp_accounting"} & set(modules.split())


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    shared = Path(sys.argv[1]), context.Barrier(2, timeout=300), context.Queue()
    for _ in range(2):
        context.Process(target=race, args=shared).start()
    print(json.dumps(sorted(shared[2].get(timeout=600) for _ in range(16))))


def test_a_file_that_several_records_share_joins_none_of_them(path, tmp_path):
    blank, own = tmp_path / "blank", tmp_path / "own"
    for file in (blank, own):
        file.write_text(file.name)
    files = [("alice", blank), ("bob", blank), ("bob", own)]
    admit(path, ["alice", "bob", "bob"], pure(1), files=files, budget=9, copies="distinct").charge(RECORD)
    with pytest.raises(ValueError, match="both 'alice' and 'bob'"):
        admit(path, ["robert"], pure(1), files=[("robert", blank)], copies="same")
    admit(path, ["robert"], pure(1), files=[("robert", blank), ("robert", own)], copies="same").charge(RECORD)
    assert [spent(path, name) for name in ("alice", "bob", "robert")] == [1, 3, 3]
