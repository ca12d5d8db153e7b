import pytest

from accounting._cli import main


def test_epsilon_as_json(run_command):
    result = run_command(main, "epsilon", "--noise-multiplier", 2, "--delta", 1e-6, "--json").json
    assert result == {
        "epsilon": pytest.approx(4.88655411746221, rel=1e-10),
        "delta": 1e-6,
        "noise_multiplier": 2.0,
        "adjacency": "replace_one",
        "uses": 1,
        "independent": False,
    }


def test_noise_with_every_option(run_command):
    options = ["--delta", 1e-5, "--adjacency", "add_remove", "--uses", 100, "--independent", "--json"]
    result = run_command(main, "noise", "--epsilon", 13.2067122404519, *options).json
    assert result["noise_multiplier"] == pytest.approx(4.0, rel=1e-10)


def test_printed_figures_are_rounded_up(run_command):
    # The exact value is 1.060701862328, which rounds to the nearest as 1.06070186.
    assert "epsilon 1.06070187 " in run_command(main, "epsilon", "--noise-multiplier", 8, "--delta", 1e-6).out


def test_infinity_is_null(run_command):
    assert (
        run_command(main, "epsilon", "--noise-multiplier", 0, "--delta", 1e-6, "--json").json["epsilon"]
        is None
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["noise", "--epsilon", 0, "--delta", 1e-6], "epsilon"),
        (["noise", "--epsilon", "nan", "--delta", 1e-6], "epsilon"),
        (["epsilon", "--noise-multiplier", 1, "--delta", 2], "delta"),
        (["epsilon", "--noise-multiplier", 1, "--delta", 1e-6, "--adjacency", "swap"], "swap"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(run_command, arguments, cause):
    outcome = run_command(main, *arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
