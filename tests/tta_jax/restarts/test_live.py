import io
import itertools
import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import accounting
import dp_jax
import tta_jax
from tta_jax._commands.adapt_loop import AdaptLoop
from tta_jax._live.learner import Learner
from tta_jax._restarts.journal import Journal

DATA = Path(__file__).parent / "data"
IDS = [f"scan {index}" for index in range(200)]
LEDGER = {"ledger": "book", "budget": 7}


@pytest.fixture
def live(classifier):
    return lambda folder="state", **options: tta_jax.LiveAdapter(
        folder, **{"model": classifier, "epsilon": 4} | options
    )


@pytest.fixture
def sums(monkeypatch):
    """For each noisy sum: the ids in it, and the key of its noise."""
    found, learn = [], Learner._learn

    def spy(self, window, admitted):
        ids = [slot.id for slot, is_in in zip(window, admitted, strict=True) if is_in]
        found.append((ids, np.asarray(self.state.mechanism.secret_noise_key).tobytes()))
        return learn(self, window, admitted)

    monkeypatch.setattr(Learner, "_learn", spy)
    return found


def weights(folder):
    return ravel_pytree(tta_jax.load_classifier(folder).params)[0]


def test_it_predicts_with_the_model_that_it_exports_and_carries_on_from_it(live, images):
    with live() as first:
        before = first.predict(images[:3])
        first.predict(images[3:70])
        first.export("one window")
    first.export("closed")
    with live() as second:
        second.export("reopened")
        after = second.predict(images[:3], ids=[7, "b", "c"])
    assert [row.path for row in (*before, *after)] == ["0", "1", "2", "7", "b", "c"]
    source, early, closed, reopened = map(weights, ("model", "one window", "closed", "reopened"))
    assert (source != early).any()
    assert (early != closed).any()
    np.testing.assert_array_equal(closed, reopened)

    Path("photos").mkdir()
    for index in range(3):
        images[index].save(f"photos/{index}.png")
    for rows, model in [(before, "model"), (after, "reopened")]:
        expected = tta_jax.predict_folder("photos", model=model)
        assert [row.confidence for row in rows] == pytest.approx(
            [row.confidence for row in expected], abs=1e-5
        )
    privacy = json.loads(Path("reopened/privacy.json").read_text())
    assert (
        3.999
        < accounting.epsilon(second._adapter.privacy.noise_multiplier, delta=1e-6)
        <= privacy["epsilon"]
        <= 4
    )
    assert live("chained", model="reopened").privacy["epsilon"] > 5.8
    assert live("loaded", model=tta_jax.load_classifier("reopened")).privacy["epsilon"] > 5.8


def test_a_short_last_window_gets_the_noise_of_a_full_one(live):
    moved = []
    for count in (1, 64):
        with live(f"state {count}") as adapter:
            adapter.predict([None] * count)
        moved.append(np.linalg.norm(ravel_pytree(adapter._learner.state.optimizer)[0]))
    gaussian, size = adapter._adapter.privacy, ravel_pytree(adapter._learner.state.adapted)[0].size
    deviation = gaussian.noise_multiplier * gaussian.clip_norm / np.sqrt(1 - gaussian.correlation**2) / 64
    assert moved == pytest.approx([deviation * np.sqrt(size)] * 2, rel=0.25)  # five standard errors


def test_an_id_enters_one_sum_ever_under_threads_and_restarts(live, images, sums):
    for _ in range(2):
        with live() as adapter, ThreadPoolExecutor(4) as pool:
            calls = [
                (images[i : i + 20], [f" {id_}\u200b", *IDS[i + 1 : i + 20]])
                for i, id_ in enumerate(IDS[:150])
            ]
            results = list(pool.map(lambda call, adapter=adapter: adapter.predict(*call), calls[::10]))
        assert all(row.label for rows in results for row in rows)
    assert sorted(id_ for ids, _ in sums for id_ in ids) == sorted(IDS[:160])
    assert [len(ids) for ids, _ in sums] == [64, 64, 32]


def test_a_bad_image_keeps_its_slot_and_fails_no_other(live, images, sums, caplog):
    images[0].save(png := io.BytesIO(), "PNG")
    with live() as adapter:
        found = adapter.predict(
            [png.getvalue(), png.getvalue()[:40], None, "a.png", images[0], images[1]], [*"abcde", " "]
        )
    assert [row.label is None for row in found] == [False, True, True, True, False, False]
    assert found[0][1:] == pytest.approx(found[4][1:], abs=1e-5)
    assert [ids for ids, _ in sums] == [[*"abcde"]]
    assert "empty id" in caplog.text


def test_killed_at_any_moment_it_carries_on_and_each_id_is_charged_once(live, images, sums, killed_at):
    for moment in itertools.count():
        os.chdir(shutil.copytree(DATA, Path(f"moment {moment}").absolute()))
        sums.clear()
        with killed_at(moment) as dead, live(**LEDGER) as adapter:
            adapter.predict(images[:70], IDS[:70])
        with live(**LEDGER) as adapter:
            adapter.predict(images[:80], IDS[:80])
        used, state = [id_ for ids, _ in sums for id_ in ids], accounting.ledger_state("book")
        assert len(used) == len(set(used))
        assert len({key for _, key in sums}) == len(sums)
        assert set(IDS[70:80]) <= set(used)
        assert len(used) <= state["records"] == state["runs"][0]["records"] <= 80
        assert [run["run_id"] for run in state["runs"]] == [adapter.privacy["run_id"]]
        assert state["epsilon"] == pytest.approx(4)
        with sqlite3.connect("book") as book:
            assert set(used) <= {id_ for (id_,) in book.execute("SELECT id FROM records")}
        os.chdir("..")
        if not dead:
            break
    assert moment > 15


def test_an_update_that_cannot_be_saved_is_never_served_and_its_noise_never_used_again(
    live, images, sums, monkeypatch, caplog
):
    commit = Journal.commit

    def full_disk(self, **changes):
        if "arrays" in changes:
            raise OSError("the disk is full")
        commit(self, **changes)

    with live() as adapter:
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "commit", full_disk)
            adapter.predict(images[:64], IDS[:64])
            adapter.export("out")
        np.testing.assert_array_equal(ravel_pytree(adapter._learner.served)[0], weights("model"))
        adapter.predict(images[:65], IDS[:65])
    assert "the disk is full" in caplog.text
    assert [ids for ids, _ in sums] == [IDS[:64], IDS[64:65]]
    assert sums[0][1] != sums[1][1]


def test_the_saved_state_holds_no_secret_and_only_its_owner_can_read_it(live, images):
    with live() as adapter:
        adapter.predict(images[:70])
        adapter.export("out")
        state, saved = adapter._learner.state, Path("state/state.sqlite").read_bytes()
    assert np.asarray(ravel_pytree(state.adapted)[0][:8]).tobytes() in saved
    for secret in (state.mechanism.secret_noise_key, state.mechanism.secret_last_noise):
        assert np.asarray(secret).tobytes()[:32] not in saved
    assert not any(path.stat().st_mode & 0o077 for path in (Path("state"), *Path("state").iterdir()))
    with pytest.raises(ValueError, match="must stay apart"):
        adapter.export("state/out")


def test_the_ledger_leaves_out_spent_ids_and_refuses_a_copy_that_fell_behind(live, images, sums, caplog):
    for folder, ids in [("first", IDS[:4]), ("second", IDS[2:6]), ("state", IDS[:8])]:
        with live(folder, **LEDGER) as adapter:
            adapter.predict(images[: len(ids)], ids)
            with pytest.raises(ValueError, match="needs ids"):
                adapter.predict(images[:1])
    assert sums[-1][0] == IDS[:2] + IDS[4:8]  # the budget pays for two runs

    shutil.copytree("state", "copy")
    copy = live("copy", **LEDGER)
    with live(**LEDGER) as original:
        original.predict(images[:1], ["new"])
    copy.predict(images[:1], ["new"])
    with pytest.raises(ValueError, match="copy or was restored"):
        copy.close()
    assert [ids for ids, _ in sums[3:]] == [["new"]]
    with pytest.raises(ValueError, match="copy or was restored"):
        live("copy", **LEDGER)
    with pytest.raises(ValueError, match="never charged"):
        live("state", ledger=shutil.copy(DATA.parents[2] / "accounting" / "ledger_v2.sqlite", "other"))


def test_an_image_that_cannot_afford_the_charge_moves_nothing(live, images):
    def learned(folder, image):
        with live(folder, insecure_seed=0) as adapter:
            adapter._learner._spend = lambda _: [True, False]
            adapter.predict([images[0], image], ["a", "b"])
        return ravel_pytree(adapter._learner.state.adapted)[0]

    np.testing.assert_array_equal(learned("one", images[1]), learned("other", None))


def test_the_ledger_does_not_take_a_services_images_for_new_under_their_paths(live, images, monkeypatch):
    monkeypatch.setattr(AdaptLoop, "over_images", lambda loop, _: loop.adapter.init(loop.classifier.params))
    with live(**LEDGER) as adapter:
        adapter.predict(images[:1], IDS[:1])
    adapter.export("served")

    def epsilon(index, **options):
        Path(folder := f"photos {index}").mkdir()
        images[index].save(f"{folder}/{index}.png")
        options |= LEDGER | {"model": "served", "out": f"out {index}", "epsilon": 4, "no_verdict": True}
        return tta_jax.adapt_folder(folder, **options).privacy["epsilon"]

    assert epsilon(0) > 5.8
    assert epsilon(1, new_records=True) == pytest.approx(4)


def test_an_image_that_the_ledger_knows_by_two_names_enters_one_sum(live, images, sums, monkeypatch):
    monkeypatch.setattr(AdaptLoop, "over_images", lambda loop, _: loop.adapter.init(loop.classifier.params))
    names, ledger = ["a.png", "b.png"], {"ledger": "book", "budget": 20}
    Path("photos").mkdir()
    for name in names:
        images[0].save(f"photos/{name}")
    tta_jax.adapt_folder(
        "photos", model="model", out="out", epsilon=1, no_verdict=True, copies="same", **ledger
    )
    for name in names:
        with live(**ledger) as adapter:
            adapter.predict(images[:1], [name])
    assert [ids for ids, _ in sums] == [["a.png"], []]


def test_it_learns_from_its_last_window_when_closed_at_exit(live, images, sums):
    adapter = live()
    adapter.predict(images[:3], IDS[:3])
    adapter._thread.shutdown()  # as Python does to every executor before it calls the `atexit` handlers
    adapter.close()
    assert [ids for ids, _ in sums] == [IDS[:3]]


def test_a_linked_or_mounted_folder_is_used_where_it_is(live):
    for name in ("lost+found", ".partial-0123abcd"):
        Path("volume", name).mkdir(parents=True)
    Path("state").symlink_to("volume")
    before = Path("volume").stat().st_ino
    live().close()
    assert Path("volume").stat().st_ino == before
    assert not any(Path(name).stat().st_mode & 0o077 for name in ("volume", "volume/state.sqlite"))


def test_misuse_is_refused(live, images, monkeypatch):
    with live() as adapter:
        with pytest.raises(ValueError, match="in use by another run"):
            live()
        with pytest.raises(ValueError, match="2 images but 1 ids"):
            adapter.predict(images[:2], ["a"])
        with pytest.raises(ValueError, match="list of ids"):
            adapter.predict(images[:2], "ab")
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            with pytest.raises(ValueError, match="before a fork"):
                adapter.predict(images[:1])
    adapter.export("out")
    with pytest.raises(ValueError, match="closed"):
        adapter.predict(images[:1])
    for message, options in {
        r"epsilon \(4.0, not 8.0\)": {"epsilon": 8},
        "ledger": LEDGER,
        "model": {"model": "out"},
    }.items():
        with pytest.raises(ValueError, match=f"differs in its {message}"):
            live(**options)
    with pytest.raises(ValueError, match="no run's folder"):
        live("model")
    with pytest.raises(ValueError, match="no guarantee"):
        live("seeded", insecure_seed=0, **LEDGER)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"scan 1", b"scan x")),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"epsilon": 4', b'"epsilon": 5')),
        lambda path: sqlite3.connect(path, isolation_level=None).execute(
            "DELETE FROM entries WHERE key = 'scan 2'"
        ),
        Path.unlink,
    ],
)
def test_a_damaged_folder_is_refused_and_left_as_it_is(live, damage):
    shutil.copytree(DATA / "live_v1", "state")
    Path("state/.lock").touch()
    damage(Path("state/state.sqlite"))
    before = {path: path.read_bytes() for path in Path("state").iterdir()}
    with pytest.raises(ValueError, match="damaged"):
        live()
    assert {path: path.read_bytes() for path in Path("state").iterdir()} == before


def test_a_folder_of_version_1_carries_on(live, images, sums):
    """It was made at epsilon 4, from the first three images and ids."""
    with live(shutil.copytree(DATA / "live_v1", "state")) as adapter:
        adapter.export("out")
        adapter.predict(images[:4], IDS[:4])
    assert (weights("out") != weights("model")).any()
    assert [ids for ids, _ in sums] == [IDS[3:4]]
    assert dp_jax.without_secrets(adapter._learner.state).batches == 2


def test_an_endless_stream_settles_well_inside_the_radius(live, images):
    """An update moves the parameters by at most 0.027, then halves their distance. The radius is 0.051."""
    with live(records=128, epsilon=40) as adapter:
        adapter.predict(images[:1] * 64 * 15)
    adapter.export("out")
    assert 0.01 < np.linalg.norm(weights("out") - weights("model")) / np.sqrt(200) < 0.03
