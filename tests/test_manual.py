"""The examples of README.md and docs/ run, and the figures that follow from the code are the code's.

Tiny models and files stand in for the real ones. A `text` block straight after an example is what that
example must print, with `...` for any text. Measured figures, such as accuracies, are not checked here.
"""

import doctest
import logging
import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import typer.main
from PIL import Image

import accounting._cli
import nvdp_jax._cli
import tta_jax._cli
from accounting._statements import attacker_odds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = {"dp-account": accounting._cli, "dp-tta": tta_jax._cli, "nvdp": nvdp_jax._cli}
# These pages' commands take long on any model, or are those of the README.
ONLY_PARSED = re.compile(r"docs/(benchmarks/.*|methods/nvdp-paper|guides/adaptation)")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = {
    "google/vit-base-patch16-224": ROOT / "tests/tta_jax/golden/hf_vit",
    MINILM: ROOT / "tests/nvdp_jax/data/bert",
}


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix()


def text_of(name):
    return (ROOT / f"{name}.md").read_text(encoding="utf-8")


def examples(page, language):
    """Each block of code, with the output shown under it, or "" if there is none."""
    return re.findall(rf"```{language}\n([^`]*)```\n(?:\n```text\n([^`]*)```)?", text_of(name_of(page)))


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.partition(" ")[0] in PROGRAMS]


def pages(having):
    return pytest.mark.parametrize("page", [page for page in PAGES if having(page)], ids=name_of)


def assert_prints(printed, shown):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), f"{printed}\nis not\n\n{shown}"


def table(name, first_heading):
    """The cells of a page's table, row by row, starting with its headings."""
    found = re.search(rf"^\| {re.escape(first_heading)} \|.*?\n\n", text_of(name), re.DOTALL | re.MULTILINE)
    headings, _, *rows = found[0].strip().splitlines()
    return [line.strip("| ").split(" | ") for line in (headings, *rows)]


def rounded_like(shown, value):
    """`value` with as many decimals as the page shows."""
    return f"{value:,.{len(shown.partition('.')[2])}f}"


@pytest.fixture(scope="module")
def trained():
    """Several pages train the same model."""
    return {}


@pytest.fixture
def _files(_workplace, monkeypatch, trained):
    train = nvdp_jax.train

    def train_once(data, **options):
        key = tuple(options.get(name) for name in ("encoder", "release_epsilon", "train_epsilon"))
        if key not in trained:
            # Some draws leave so small a model unable to tell its classes apart, and `count` refuses that.
            seed = None if options.get("train_epsilon") else 0
            trained[key] = train(data, **options | {"epochs": 1, "insecure_seed": seed})
        return trained[key]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: str(TINY[name]))
    monkeypatch.setattr(nvdp_jax, "train", train_once)
    monkeypatch.setattr("nvdp_jax._training.receiver_head._STEPS", 2)
    shutil.copy(ROOT / "tests/tta_jax/golden/onnx/folded_resnet.onnx", "resnet.onnx")
    rng = np.random.default_rng(0)
    for folder in ("photos", "new-photos", "labelled-photos", "scans"):
        for name in ("cat", "hound"):
            Path(folder, name).mkdir(parents=True)
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(Path(folder, name, "a.png"))
    rows = [("sentence", "label", "patient")]
    rows += [(f"film {row} is {('bad', 'good')[row % 2]}", str(row % 2), f"p{row // 3}") for row in range(8)]
    for name in ("train.tsv", "dev.tsv", "private.tsv", "private.csv", "mine.csv", "notes.csv"):
        separator = "\t" if name.endswith(".tsv") else ","
        Path(name).write_text("".join(separator.join(row) + "\n" for row in rows))


@pytest.fixture
def _logger_level():
    """One example silences the library's logger."""
    logger = logging.getLogger("dp_jax")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.mark.usefixtures("_files", "_logger_level")
@pages(lambda page: examples(page, "python"))
def test_the_python_examples_print_what_is_shown(capsys, page):
    for code, shown in examples(page, "python"):
        exec(code, {})
        printed = capsys.readouterr().out
        if shown:
            assert_prints(printed, shown)


@pytest.mark.usefixtures("_files")
@pages(lambda page: any(commands(block) for block, _ in examples(page, "sh")))
def test_the_commands_print_what_is_shown(run_command, page):
    if page.stem == "budgets":  # it starts from the model of another page
        nvdp_jax.train("train.tsv", encoder=MINILM, release_epsilon=8).save("model")
    for block, shown in examples(page, "sh"):
        printed = ""
        for program, name, *arguments in commands(block):
            if ONLY_PARSED.fullmatch(name_of(page)) or name == "preview":
                typer.main.get_command(PROGRAMS[program].app).commands[name].make_context(name, arguments)
            else:
                outcome = run_command(PROGRAMS[program].main, name, *arguments)
                assert outcome.status == 0, outcome.err
                printed += outcome.out
        if shown:
            assert_prints(printed, shown)


def test_no_example_or_output_escapes_the_checks():
    for page in PAGES:
        text = text_of(name_of(page))
        found = {language: examples(page, language) for language in ("python", "sh")}
        for language, blocks in found.items():
            assert text.count(f"```{language}\n") == len(blocks), page
        outputs = [shown for blocks in found.values() for _, shown in blocks if shown]
        assert text.count("```text\n") == len(outputs), page


@pytest.mark.parametrize(
    ("sentence", "uses"),
    [
        ("used on 30 nights has spent {:.1f},", {"uses": 30, "independent": True}),
        ("four images of one patient in one run can cost that patient {:.1f}.", {"uses": 4}),
        ("two runs at 10 give {:.1f} ", {"uses": 2, "independent": True}),
    ],
)
def test_the_costs_of_repeated_use(sentence, uses):
    noise = accounting.noise_multiplier(10.0, delta=1e-6)
    assert sentence.format(accounting.epsilon(noise, delta=1e-6, **uses)) in text_of("docs/guides/budgets")


def test_the_attackers_odds():
    epsilons, gaussian, pure = (row[1:] for row in table("docs/guides/epsilon", "Epsilon"))
    for row, odds, delta in [(gaussian, attacker_odds.of_gaussian, 1e-6), (pure, attacker_odds.of_any, 0.0)]:
        for epsilon, cell in zip(epsilons, row, strict=True):
            shown = cell.removesuffix("%")
            assert shown == rounded_like(shown, 100 * odds(float(epsilon), delta).accuracy)


def test_the_epsilons_of_boxes():
    def interval(cell):
        ends = [float(number) for number in re.findall(r"[\d.]+", cell.replace("fixed", "1"))]
        return (ends[0], ends[-1]) if ends else None

    _, *boxes, published = table("docs/methods/nvdp-maths", "K")
    assert boxes
    for slots, dim, norm, std, alpha, shown in boxes:
        box = nvdp_jax.Bounds(
            slots=int(slots), dim=int(dim), mean_norm=float(norm), std=interval(std), alpha=interval(alpha)
        )
        assert shown == rounded_like(shown, nvdp_jax.certified_epsilon(box, delta=1e-5))

    slots, dim, norm, std, alpha, shown = published
    box = nvdp_jax.published_bounds(
        slots=int(slots), dim=int(dim), mean_norm=float(norm), alpha_max=interval(alpha)[1]
    )
    assert std == f"at least {box.std[0]:.4f}"
    assert shown.startswith("infinite")
    assert nvdp_jax.certified_epsilon(box, delta=1e-5) == np.inf


def test_how_close_the_cap_stays_to_the_mean():
    epsilons, _, cosines = (
        row[1:] for row in table("docs/methods/nvdp-maths", "Epsilon for one component, d = 8")
    )
    mean = np.broadcast_to(np.eye(8)[0], (20_000, 1, 8))
    posterior = nvdp_jax.Posterior(mean, log_std=np.zeros_like(mean))
    for epsilon, shown in zip(epsilons, cosines, strict=True):
        cap = nvdp_jax.Cap(slots=1, dim=8, epsilon=float(epsilon))
        z = nvdp_jax.release(posterior, cap, insecure_seed=0).z
        assert z[:, 0, 0].mean() == pytest.approx(float(shown), abs=0.01)  # four standard errors


@pytest.mark.parametrize("epsilon", [1.0, 10.0])
def test_how_many_images_class_balancing_takes(epsilon):
    images = int(re.search(r"epsilon of 1 or more, it is (\d+) images", text_of("docs/guides/adaptation"))[1])

    def correlation(records):
        adapter = tta_jax.default_adapter(np.dot, epsilon=epsilon, delta=1e-6, records=records, classes=10)
        return adapter.privacy.correlation

    pattern = r"is ([\d.]+) for bounded Tent on three or more classes\. Elsewhere it is ([\d.]+),"
    stated = re.search(pattern, text_of("docs/methods/default-adapter")).groups()
    assert stated == (str(correlation(images - 1)), str(correlation(images)))
