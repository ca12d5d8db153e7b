import csv
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import accounting
import tta_jax
from _dp_io.privacy_record import PrivacyRecord
from tta_jax._cli import main
from tta_jax._commands import adapt_options
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax._commands.method_names import METHODS
from tta_jax._images import batching
from tta_jax._images.image_set import open_images


@pytest.fixture
def adapt(run_command, shallow_vit, photos, tmp_path):
    def run(*options, out="out", images=photos, model=shallow_vit):
        return run_command(main, "adapt", images, "--model", model, "--out", tmp_path / out, *options)

    return run


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_adapt_saves_the_model_and_its_guarantee_and_nothing_else(adapt, golden, photos, tmp_path):
    options = ["--predictions", tmp_path / "online.csv", "--report", tmp_path / "report.svg", "--json"]
    outcome = adapt("--epsilon", 10, "--batch-size", 4, *options, model=golden / "hf_vit")
    assert "Adapting" in outcome.err
    saved, source = contents(tmp_path / "out"), contents(golden / "hf_vit")
    privacy = json.loads(saved.pop("privacy.json"))
    verdict = outcome.json["verdict"]
    assert outcome.json == {
        "out": str(tmp_path / "out"),
        "records": 10,
        "privacy": privacy,
        "verdict": verdict,
    }
    assert verdict["outcome"] == "unclear"
    assert saved.keys() == source.keys()

    assert (privacy["private"], privacy["adjacency"], privacy["delta"]) == (True, "replace_one", 1e-6)
    exact = accounting.epsilon(privacy["mechanism"]["noise_multiplier"], delta=1e-6)
    assert 9.999 < exact <= privacy["epsilon"] <= 10
    assert any("copies" in limit for limit in privacy["not_covered"])

    before, after = (
        load_file(folder / "model.safetensors") for folder in (golden / "hf_vit", tmp_path / "out")
    )
    assert {name for name in before if (before[name] != after[name]).any()} == {
        n for n in before if "layernorm" in n
    }
    assert "NOT PRIVATE" in (tmp_path / "report.svg").read_text()

    # Ten images make one update, so every online prediction is the source model's.
    online = sorted(table(tmp_path / "online.csv"), key=lambda row: row["path"])
    offline = tta_jax.predict_folder(photos, model=golden / "hf_vit")
    assert [(row["path"], int(row["class_index"])) for row in online] == [p[:2] for p in offline]


def test_each_run_has_its_own_order_and_noise_and_a_record_that_ignores_content(adapt, photos, tmp_path):
    adapt("--epsilon", 1, "--predictions", tmp_path / "first.csv", out="first")
    shutil.copy(photos / "cat" / "0.png", photos / "cat" / "3.png")
    (photos / "cat" / "6.png").write_bytes(b"not an image")
    outcome = adapt("--epsilon", 1, "--predictions", tmp_path / "second.csv", out="second")
    assert "2 copies of one image" in outcome.err
    assert f"cannot read {photos / 'cat' / '6.png'}" in outcome.err

    first, second = contents(tmp_path / "first"), contents(tmp_path / "second")
    assert [name for name in first if first[name] != second[name]] == ["model.safetensors"]
    orders = [[row["path"] for row in table(tmp_path / name)] for name in ("first.csv", "second.csv")]
    assert sorted(orders[0]) == sorted(orders[1])
    assert len({tuple(orders[0]), tuple(orders[1]), tuple(sorted(orders[0]))}) == 3


def test_an_unreadable_image_keeps_its_slot_and_the_stream_is_padded_with_nothing(golden, photos):
    paths = open_images(photos).files
    classifier = tta_jax.load_classifier(golden / "hf_vit")
    whole = list(batching.read(batching.cut(paths, 4, window=2), classifier, 4, ""))
    paths[1].path.write_bytes(paths[1].path.read_bytes()[:60])
    broken = list(batching.read(batching.cut(paths, 4, window=2), classifier, 4, ""))
    readable = np.concatenate([batch.readable for batch in broken])
    assert readable.tolist() == [True, False] + [True] * 8 + [False] * 6
    np.testing.assert_array_equal(
        *(np.concatenate([b.pixels for b in run])[readable] for run in (whole, broken))
    )


def test_images_are_found_once_each_by_name(photos):
    shutil.copy(photos / "cat" / "0.png", photos / "Été.PNG")
    for stray in ("._0.png", "notes.txt", ".cache/0.png"):
        (photos / stray).parent.mkdir(exist_ok=True)
        (photos / stray).write_bytes(b"x")
    (photos / "cat" / "loop").symlink_to(photos)
    assert sorted(file.path.name for file in open_images(photos).files) == [
        *(f"{i}.png" for i in range(10)),
        "Été.PNG",
    ]


def test_a_seeded_default_run_repeats_at_any_batch_size_and_says_that_it_is_not_private(adapt, tmp_path):
    many = tmp_path / "many"
    many.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (130, 4, 4, 3), np.uint8)):
        Image.fromarray(pixels).save(many / f"{index}.png")
    for out, size in (("first", 64), ("second", 1024)):
        options = ["--epsilon", 10, "--insecure-seed", 987654321, "--batch-size", size]
        assert "NOT PRIVATE" in adapt(*options, out=out, images=many).out
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    text = (tmp_path / "first" / "privacy.json").read_text()
    assert (json.loads(text)["private"], json.loads(text)["epsilon"]) == (False, None)
    assert "987654321" not in text


def test_a_private_batch_read_in_pieces_gives_the_same_model(adapt, shallow_vit, tmp_path, monkeypatch):
    sizes, read = [], batching.read
    monkeypatch.setattr(batching, "read", lambda *given: sizes.append(given[2]) or read(*given))
    monkeypatch.setattr(batching, "microbatch_size", lambda _: 2)
    options = ["--epsilon", 10, "--insecure-seed", 0, "--method", "tent", "--batch-size", 4, "--window", 2]
    options.append("--no-verdict")
    adapt(*options, out="whole")
    monkeypatch.setattr(adapt_options, "_MIN_RECORDS_PER_STEP", 1)
    adapt(*options, out="pieces")
    assert sizes == [4, 2]
    whole, pieces = (load_file(tmp_path / out / "model.safetensors") for out in ("whole", "pieces"))
    source = load_file(shallow_vit / "model.safetensors")
    moved = max(np.abs(whole[name] - source[name]).max() for name in source)
    assert max(np.abs(whole[name] - pieces[name]).max() for name in source) < moved / 1000
    original = AdaptOptions(method="tent", no_privacy=True)
    assert original.read_size_and_window(tta_jax.load_classifier(shallow_vit), None) == (64, 1)


def test_eata_with_public_images_and_without_privacy(adapt, golden, tmp_path):
    public = tmp_path / "public"
    public.mkdir()
    shutil.copy(golden / "tall.png", public)
    options = ["--method", "eata", "--fisher-images", public, "--batch-size", 1, "--window", 4]
    privacy = adapt("--no-privacy", "--clip-norm", 2, *options, "--json").json["privacy"]
    assert privacy["mechanism"] == {"name": "clip_only", "method": "eata", "clip_norm": 2.0, "batch_size": 4}
    assert (privacy["private"], privacy["epsilon"]) == (False, None)


@pytest.mark.parametrize("method", ["default", *METHODS])
def test_every_method_reports_the_mechanism_that_it_uses(golden, method):
    classifier = tta_jax.load_classifier(golden / "timm_convnext")
    private, public = (
        AdaptOptions(method=method, epsilon=2.0, batch_size=5),
        AdaptOptions(method=method, no_privacy=True),
    )
    adapter = private.adapter_for(classifier, 10_000)
    both = (adapter.privacy.noise_multiplier**-2 + private.verdict_noise**-2) ** -0.5
    assert 1.999999 < accounting.epsilon(both, delta=1e-6) <= private.record(adapter).epsilon <= 2
    assert not public.record(public.adapter_for(classifier, 10_000)).private
    assert ("['final_norm']['scale']" in adapter.init(classifier.params).adapted) == (
        method not in ("sar", "deyo", "deyo-come")
    )


@pytest.mark.parametrize(
    ("options", "where", "cause"),
    [
        ([], {}, "--epsilon or"),
        (["--epsilon", 1, "--no-privacy"], {}, "--epsilon or"),
        (["--epsilon", 0], {}, "epsilon must be greater than 0"),
        (["--epsilon", "inf"], {}, "epsilon must be a finite"),
        (["--epsilon", 500], {}, "lower epsilon"),
        (["--epsilon", 1, "--delta", 1], {}, "delta"),
        (["--epsilon", 1, "--batch-size", 0], {}, "--batch-size"),
        (["--epsilon", 1, "--method", "tnet"], {}, "unknown method 'tnet'"),
        (["--epsilon", 1, "--learning-rate", 1], {}, "need a --method"),
        (["--epsilon", 1], {"images": "nowhere"}, "nowhere does not exist"),
        (["--epsilon", 1], {"images": "empty"}, "holds no images"),
        (["--epsilon", 1], {"images": "broken"}, "can be read"),
        (["--epsilon", 1], {"model": "nobody/nothing"}, "nobody/nothing"),
        (["--epsilon", 1], {"model": "empty"}, "config.json"),
        (["--epsilon", 1], {"out": "empty"}, "already exists"),
        (["--epsilon", 1], {"out": "broken/a.png/out"}, "not a folder"),
        (["--epsilon", 1, "--predictions", "broken/a.png"], {}, "already exists"),
        (["--epsilon", 1, "--predictions", "out/online.csv"], {}, "not private"),
        (["--epsilon", 1, "--report", "out/report.png"], {}, "not private"),
        (["--epsilon", 1, "--report", "report.doc"], {}, "must end in"),
        (["--epsilon", 1, "--method", "eata", "--fisher-images", "photos/cat"], {}, "without noise"),
        (["--epsilon", 1, "--reference-images", "photos/cat"], {}, "among the --reference-images"),
        (["--epsilon", 1, "--reference-images", "nowhere"], {}, "nowhere does not exist"),
        (["--epsilon", 1, "--reference-images", "broken", "--method", "tent"], {}, "default method only"),
    ],
)
def test_a_mistake_is_one_message_before_any_work(adapt, tmp_path, monkeypatch, options, where, cause):
    def no_such_model(name, **_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("404")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", no_such_model)
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "broken" / "a.png").write_bytes(b"x")
    before = set(tmp_path.rglob("*"))
    outcome = adapt(*options, **where)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
    assert set(tmp_path.rglob("*")) == before


def test_predict_writes_the_checkpoints_answers_as_inert_text(run_command, golden, tmp_path):
    images = tmp_path / "images"
    images.mkdir()
    shutil.copy(golden / "tall.png", images / "=1+1.png")
    shutil.copy(golden / "wide.png", images / "b.png")
    (images / "c.jpg").touch()
    arguments = ["--model", golden / "timm_vit", "--predictions", tmp_path / "p.csv", "--json"]
    assert run_command(main, "predict", images, *arguments).json == {
        "predictions": str(tmp_path / "p.csv"),
        "records": 3,
    }
    *rows, unreadable = table(tmp_path / "p.csv")
    odds = np.exp(load_file(golden / "expected.safetensors")["timm_vit.logits"])
    assert [row["path"] for row in rows] == ["'=1+1.png", "b.png"]
    assert [row["label"] for row in rows] == [["cat", "dog, hound", "'=fox"][i] for i in odds.argmax(1)]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(odds.max(1) / odds.sum(1), abs=1e-5)
    assert unreadable == {"path": "c.jpg", "class_index": "", "label": "", "confidence": ""}


def test_evaluate_compares_two_models_on_the_same_images(run_command, golden, photos, tmp_path):
    classifier = tta_jax.load_classifier(golden / "hf_vit")
    for name, favourite in (("always-cat", 0), ("always-dog", 1)):
        classifier.params["head"]["bias"] = 100 * np.eye(3, dtype=np.float32)[favourite]
        classifier.save(classifier.params, tmp_path / name)
    models = ["--model", tmp_path / "always-cat", "--source", tmp_path / "always-dog"]
    result = run_command(main, "evaluate", photos, *models, "--json").json
    assert (result["metric"], result["score"], result["source"]["score"]) == ("accuracy", 0.4, 0.3)
    assert result["gain"]["interval"][0] < result["gain"]["score"] == 0.1 < result["gain"]["interval"][1]
    Image.new("L", (4, 4)).save(photos / "loose.png")
    assert "loose.png has no class" in run_command(main, "evaluate", photos, *models).err


def test_a_version_1_privacy_record_still_opens():
    record = PrivacyRecord.read(Path(__file__).parents[1] / "adapted_v1")
    assert (record.epsilon, record.delta, record.unit) == (pytest.approx(10), 1e-6, "image")
    assert record.mechanism["noise_multiplier"] == pytest.approx(1.08217366)
    assert tta_jax.load_classifier(Path(__file__).parents[1] / "adapted_v1").labels[0] == "cat"
