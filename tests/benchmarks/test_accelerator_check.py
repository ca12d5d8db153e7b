import time

import pytest


@pytest.fixture
def check(benchmark):
    return benchmark("accelerator_check")


def test_it_names_tests_and_races_that_exist(check, benchmark):
    assert all((check.CHECKOUT / path).is_file() for path in check.TESTS)
    assert {*check.RACES, *check.SMALL_RACES} <= benchmark("races.definitions").RACES.keys()


def test_a_failing_test_is_reported_by_name(check, tmp_path):
    (tmp_path / "test_two.py").write_text("def test_good():\n    pass\ndef test_bad():\n    assert 2 < 1\n")
    found = check.run_tests(time.monotonic() + 600, (tmp_path / "test_two.py",), "tpu", "highest")
    assert (found["outcome"], found["count"]) == ("failed", 2)
    assert [(name.partition("::")[2], why) for name, why in found["failures"].items()] == [
        ("test_bad", "assert 2 < 1")
    ]


def test_work_past_the_deadline_is_stopped_and_never_counts_as_passed(check):
    assert check.run_tests(time.monotonic(), check.TESTS, "cpu", "default") == {"outcome": "out of time"}
    assert check.run_race(time.monotonic(), "vit", small=True) == {"outcome": "out of time"}
