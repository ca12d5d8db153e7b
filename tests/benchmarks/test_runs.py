import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tta_jax

PARAMS = {"norm": {"scale": jnp.ones(3), "bias": jnp.zeros(3)}}
IMAGES = np.random.default_rng(0).normal(0.3 * np.arange(3), size=(2, 256, 1, 1, 3)).astype(np.float32)
LABELS = (IMAGES - 0.3 * np.arange(3)).argmax(-1)[:, :, 0, 0]


def apply(params, images):
    return images[:, 0, 0] * params["norm"]["scale"] + params["norm"]["bias"]


@pytest.mark.parametrize("episodic", [False, True])
def test_an_interrupted_stream_resumes_to_the_same_result(benchmark, tmp_path, episodic):
    runs, read = benchmark("harness.tta_runs"), []

    def segment(index):
        def batches():
            read.append(index)
            return zip(np.split(IMAGES[index], 4), np.split(LABELS[index], 4), strict=True)

        return runs.Segment(str(index), 256, batches)

    setting = runs.Setting("tent", "original", rate=1.0)
    for stream in ([segment(0)], [segment(0), segment(1)]):
        outcomes = runs.Runner(apply, PARAMS, 3, tmp_path).run(setting, stream, episodic=episodic)
    assert read == [0, 1]

    adapter = tta_jax.adapter(apply, tta_jax.tent(), optax.sgd(1.0, 0.9), privacy=None)
    state, predicted = adapter.init(PARAMS), []
    for index, batch in enumerate(IMAGES.reshape(8, 64, 1, 1, 3)):
        state, logits = adapter.step(
            PARAMS, adapter.reset(PARAMS, state) if episodic and index == 4 else state, batch
        )
        predicted.append(logits.argmax(1))
    np.testing.assert_array_equal(outcomes, np.reshape(predicted, (2, 256)) == LABELS)


def test_the_preset_reads_the_published_settings(benchmark):
    preset, setting = benchmark("tta_imagenet").preset, benchmark("harness.tta_runs").Setting
    assert preset("tent", "5", "continual") == setting("tent", "private", 5.0, clip_norm=1, rate=0.001)
    assert preset("deyo", "clip-only", "episodic") == setting("deyo", "clip-only", clip_norm=35, rate=0.005)
    assert preset("sar", "original", "continual").rate == 0.005
    assert preset("default", "original", "continual") is None


def test_recentring_removes_a_constant_shift_of_the_logits(benchmark, tmp_path):
    runs = benchmark("harness.tta_runs")
    labels = np.arange(1024) % 3
    images = np.float32(np.eye(3)[labels] + [2, 0, -2]).reshape(16, 64, 1, 1, 3)
    stream = [runs.Segment("shifted", 1024, lambda: zip(images, labels.reshape(16, 64), strict=True))]
    runner = runs.Runner(apply, PARAMS, 3, tmp_path)
    assert runs.percent(runner.run(runs.Setting("unadapted"), stream)) < 34
    assert (
        runs.percent(runner.run(runs.Setting("recentring", epsilon=10.0, rate=2.5), stream), second_half=True)
        == 100
    )
