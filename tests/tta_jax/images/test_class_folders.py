import numpy as np
import pytest

from tta_jax._commands import metrics
from tta_jax._images import class_folders

IMAGENET = ["tench, Tinca tinca", "crane", "crane", "great white shark", *(f"thing {i}" for i in range(996))]


def class_of(name, labels=IMAGENET):
    return class_folders.truth([name], labels, multi_label=False).argmax()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tench, Tinca tinca", 0),
        ("tinca tinca", 0),
        ("Great_White_Shark", 3),
        ("n15075141", 999),
        ("017", 17),
    ],
)
def test_a_folder_is_named_by_label_wnid_or_index(name, expected):
    assert class_of(name) == expected


def test_labels_that_are_numbers_are_never_read_as_indices():
    assert class_of("1", ["1", "2", "3"]) == 0
    with pytest.raises(ValueError, match="not one of"):
        class_of("0", ["1", "2", "3"])


@pytest.mark.parametrize(
    ("name", "cause"), [("crane", r"classes \[1, 2\]"), ("1000", "not one of"), ("x", "'x'")]
)
def test_an_ambiguous_or_unknown_folder_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        class_of(name)


def test_accuracy_has_wilsons_interval():
    # Newcombe (1998), Statistics in Medicine 17, table I: 81 of 263.
    assert metrics.accuracy(np.arange(263) < 81).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_the_paired_interval_covers_the_true_gain_95_times_in_100():
    outcomes = np.random.default_rng(0).choice(4, (2000, 200), p=[0.3, 0.15, 0.05, 0.5])
    low, high = np.array([metrics.gain(row % 2 == 1, row >= 2).interval for row in outcomes]).T
    assert np.mean((low <= 0.1) & (high >= 0.1)) == pytest.approx(0.95, abs=0.015)
