import numpy as np
import pytest

from tta_jax._commands import class_shares

LABELS = ("healthy", "skin_cancer", "mole, naevus")


def read(tmp_path, rows, multi_label=False, header="label,share\n"):
    (path := tmp_path / "shares.csv").write_text(header + rows.replace(" / ", "\n") + "\n")
    return class_shares.read(path, LABELS, multi_label=multi_label)


@pytest.mark.parametrize(
    "rows",
    [
        "naevus,0.08 / healthy,0.9 / Skin Cancer,0.02",
        "0,90% / 1,2 % / 2,8%",
        "0,4500 / 1,100 / 2,400",
        "0,90.1 / 1,2.0 / 2,8.0",
        "skin_cancer,2% / mole,0.08",
        "0,0.9 / , / 1,0.02 / 2,0.081",
    ],
)
def test_fractions_percentages_and_counts_mean_the_same(tmp_path, rows):
    shares = read(tmp_path, rows)
    np.testing.assert_allclose(shares, [0.9, 0.02, 0.08], atol=1e-3)
    assert shares.sum() == pytest.approx(1)


def test_omitted_classes_divide_what_remains():
    np.testing.assert_allclose(class_shares.read({"1": 0.2}, LABELS, multi_label=False), [0.4, 0.2, 0.4])
    np.testing.assert_allclose(
        class_shares.read({"0": 0.7, "2": 0.3}, LABELS, multi_label=False), [0.7, 0, 0.3]
    )


def test_prevalences_are_not_scaled(tmp_path):
    np.testing.assert_allclose(read(tmp_path, "0,0.9 / 1,2% / 2,0.5", multi_label=True), [0.9, 0.02, 0.5])


@pytest.mark.parametrize(
    ("rows", "multi_label", "message"),
    [
        ("wart,0.1", False, "names 'wart', which is not exactly one of the model's 3 classes"),
        ("mole,0.1 / 2,0.1", False, "names the class 'mole, naevus' more than once"),
        ("healthy,-0.1", False, "gives 'healthy' the share '-0.1'"),
        ("healthy,most", False, "gives 'healthy' the share 'most'"),
        ("healthy,nan", False, "gives 'healthy' the share 'nan'"),
        ("healthy,", False, "gives 'healthy' the share ''"),
        (",0.1", False, "a share without a label"),
        ("skin_cancer,2", False, "leaves out 'healthy', but its shares add up to 2"),
        ("skin_cancer,1", False, "gives every image to one class"),
        ("0,0.5 / 1,0.1 / 2,0.1", False, "add up to 0.7"),
        ("0,98 / 1,2% / 2,1%", False, "add up to 98.03"),
        ("0,0 / 1,0 / 2,0", False, "add up to 0,"),
        ("0,0.5 / 1,0.1", True, "gives 'mole, naevus' no share"),
        ("0,30 / 1,2 / 2,5", True, "gives 'healthy' the share 30"),
    ],
)
def test_a_bad_table_is_named_with_its_fault(tmp_path, rows, multi_label, message):
    with pytest.raises(ValueError, match=f"shares.csv.*{message}"):
        read(tmp_path, rows, multi_label)


def test_a_table_without_the_header_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a header with the columns 'label' and 'share'"):
        read(tmp_path, "healthy,0.9 / mole,0.1", header="")
