import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile

from _dp_io import checkpoints
from nvdp_jax.encoders._load import load
from nvdp_jax.encoders._transformer import Transformer

DATA = Path(__file__).parents[1] / "data"
NAMES = ["bert", "roberta", "wav2vec2", "wav2vec2_stable"]

run = jax.jit(Transformer.states, static_argnums=(0, 3))


@functools.cache
def tiny(name):
    return load(DATA / name)


def golden(name, folder):
    """The cells of some rows, and the states of all layers that transformers gives for each row alone."""
    tensors, metadata = checkpoints.read_tensors(DATA / f"{name}_states.safetensors")
    if metadata:
        cases = [tuple(case) for case in json.loads(metadata["cases"])]
    else:
        cases = [(str(folder / f"{index}.wav"),) for index in range(len(tensors) // 2)]
        for index, (path,) in enumerate(cases):
            soundfile.write(path, tensors[f"clip_{index}"], 16_000)
    return cases, [tensors[str(index)] for index in range(len(cases))]


def states(encoder, cases, layers):
    found = {
        row: batch.states[index, batch.mask[index]]
        for batch in encoder.encode([encoder.prepare(case) for case in cases], layers)
        for index, row in enumerate(batch.rows)
    }
    return [found[row] for row in range(len(cases))]


def one_batch(encoder, cases):
    return encoder.collate([encoder.prepare(case) for case in cases], rows=8, length=24)


def copy_of(name, tmp_path):
    return Path(shutil.copytree(DATA / name, tmp_path / name))


def edit_json(path, change):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    checkpoints.write_tensors(path, change(checkpoints.read_tensors(path)[0]))


@pytest.mark.parametrize(
    ("name", "layers"),
    [*((name, (0, 1, 2)) for name in NAMES), ("bert", (0,)), ("wav2vec2_stable", (1,))],
)
def test_padded_rows_match_transformers_on_each_row_alone(tmp_path, name, layers):
    encoder, (cases, expected) = tiny(name), golden(name, tmp_path)
    inputs = one_batch(encoder, cases)
    found = np.asarray(run(encoder.network, encoder.params, inputs, layers))
    for row, all_layers in enumerate(expected):
        np.testing.assert_allclose(found[row, inputs.mask[row]], all_layers[list(layers)].mean(0), atol=2e-5)
    assert not found[~inputs.mask].any()


@pytest.mark.parametrize("poison", [np.nan, 1e30])
def test_a_clip_is_untouched_by_its_neighbours_and_by_what_pads_it(tmp_path, poison):
    encoder = tiny("wav2vec2")
    inputs = one_batch(encoder, golden("wav2vec2", tmp_path)[0])
    poisoned = np.full_like(inputs.waveform, poison)
    own = np.s_[1, : inputs.samples[1]]
    poisoned[own] = inputs.waveform[own]
    clean, found = (
        run(encoder.network, encoder.params, inputs._replace(waveform=waveform), (0, 1, 2))[1]
        for waveform in (inputs.waveform, poisoned)
    )
    np.testing.assert_array_equal(found, clean)


def test_silence_is_usable_and_finite(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(4000), 16_000)
    encoder = tiny("wav2vec2")
    inputs = one_batch(encoder, [(str(tmp_path / "a.wav"),)])
    assert inputs.mask.sum() == 12
    assert np.isfinite(run(encoder.network, encoder.params, inputs, (0, 1, 2))).all()


def test_encoding_skips_none_and_shapes_depend_on_a_rows_own_length_alone(tmp_path):
    encoder, (cases, expected) = tiny("bert"), golden("bert", tmp_path)
    pair, long = encoder.prepare(cases[3]), encoder.prepare(cases[4])
    first, last = encoder.encode([pair, None, long, pair], (2,))
    assert (first.rows, first.mask.shape, last.rows, last.mask.shape) == ([0, 3], (42, 12), [2], (21, 24))
    np.testing.assert_allclose(first.states[1, first.mask[1]], expected[3][2], atol=1e-5)
    assert first.second.sum(axis=1).tolist() == [5, 5] + [0] * 40


def test_buckets_are_few_and_capped():
    lengths = range(1, 1001)
    buckets = [tiny("wav2vec2").bucket(length) for length in lengths]
    assert sorted(set(buckets)) == [16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1000]
    assert (np.array(buckets) >= lengths).all()


@pytest.mark.parametrize("name", ["roberta", "wav2vec2"])
def test_gradients_are_finite_and_reach_the_layers_in_use_but_not_the_feature_extractor(tmp_path, name):
    encoder = tiny(name)
    inputs = one_batch(encoder, golden(name, tmp_path)[0][:2])
    loss = jax.grad(lambda params: (encoder.network.states(params, inputs, (1,)) ** 3).sum())
    grads = jax.device_get(jax.jit(loss)(encoder.params))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    assert all(leaf.any() for leaf in jax.tree.leaves(grads["embedding"]))
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads.get("features")))
    assert grads["blocks"]["query"]["kernel"].any(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("layers", [(), (-1,), (1, 3)])
def test_layers_that_do_not_exist_are_refused(layers):
    with pytest.raises(ValueError, match="between 0 and 2"):
        next(tiny("bert").encode([], layers))


@pytest.mark.parametrize("name", ["bert", "roberta"])
@pytest.mark.parametrize("first", ["good film", "good film " * 30])
def test_second_starts_after_the_first_texts_separator_also_in_a_cut_pair(name, first):
    inputs = one_batch(tiny(name), [(first, "bad plot"), (first,)])
    ids, second = inputs.ids[0, inputs.mask[0]], inputs.second[0, inputs.mask[0]]
    separator = ids.tolist().index(ids[-1])
    assert second.tolist() == [index > separator for index in range(len(ids))]
    assert not inputs.second[1:].any()
    assert not inputs.second[~inputs.mask].any()


def test_a_text_is_cut_only_past_the_limit():
    encoder = tiny("bert")
    assert [encoder.prepare(("a " * words,)).cut for words in (22, 23)] == [False, True]
    assert encoder.prepare(("a" + " " * 10**6 + "film",)).cut


def test_max_tokens_only_lowers_the_cut():
    assert load(DATA / "roberta", max_tokens=99).max_tokens == 24
    item = load(DATA / "roberta", max_tokens=6).prepare(("a good film", "a bad plot"))
    assert (item.length, item.cut) == (6, True)
    for too_few in (0, 4):
        with pytest.raises(ValueError, match="max_tokens must be"):
            load(DATA / "roberta", max_tokens=too_few)


def test_roberta_keeps_one_segment_even_if_it_has_room_for_two(tmp_path):
    folder, table = copy_of("roberta", tmp_path), "embeddings.token_type_embeddings.weight"
    edit_json(folder / "config.json", {"type_vocab_size": 2})
    edit_tensors(folder, lambda tensors: tensors | {table: np.tile(tensors[table], (2, 1))})
    assert not one_batch(load(folder), [("good", "bad")]).types.any()


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_blank_texts_are_unusable_and_odd_ones_are_not(name):
    prepare = tiny(name).prepare
    assert [prepare(cells) for cells in [("",), (" \n",), ("good", "")]] == [None] * 3
    assert all(prepare((text,)).length >= 2 for text in ("\ud800", "\x00", "好 🙂"))


def test_only_exact_copies_share_a_key():
    rows = [("a", "film"), ("a", "film"), ("a film",), ("af", "ilm"), ("A", "film")]
    keys = [tiny("bert").prepare(cells).key for cells in rows]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 4]


@pytest.mark.parametrize("name", NAMES[:3])
def test_task_prefixes_and_older_tensor_names_load(tmp_path, name):
    def older(key):
        key = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        key = key.replace("parametrizations.weight.original0", "weight_g")
        return f"{name}." + key.replace("parametrizations.weight.original1", "weight_v")

    folder = copy_of(name, tmp_path)
    edit_tensors(folder, lambda tensors: {older(key): value for key, value in tensors.items()})
    np.testing.assert_equal(jax.device_get(load(folder).params), jax.device_get(tiny(name).params))


def test_a_checkpoint_in_shards_loads(tmp_path):
    folder = copy_of("bert", tmp_path)
    tensors = checkpoints.read_tensors(folder / "model.safetensors")[0]
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        checkpoints.write_tensors(
            folder / shard, {name: tensors[name] for name in shards if shards[name] == shard}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").unlink()
    np.testing.assert_equal(jax.device_get(load(folder).params), jax.device_get(tiny("bert").params))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_checkpoints_load_as_float32(tmp_path, dtype):
    folder = copy_of("bert", tmp_path)
    edit_tensors(folder, lambda tensors: {name: value.astype(dtype) for name, value in tensors.items()})
    compare = functools.partial(np.testing.assert_allclose, atol=0.01, strict=True)
    jax.tree.map(compare, load(folder).params, tiny("bert").params)


@pytest.mark.parametrize("name", NAMES)
def test_a_fine_tuned_encoder_is_written_in_its_sources_layout_and_loads_again(tmp_path, name):
    doubled = jax.tree.map(lambda leaf: 2 * leaf, jax.device_get(tiny(name).params))
    dataclasses.replace(tiny(name), params=doubled).write(tmp_path / "copy")
    source, written = (
        checkpoints.read_tensors(root / "model.safetensors")[0] for root in (DATA / name, tmp_path / "copy")
    )
    used = (key for key in source if not key.startswith(("pooler", "masked_spec_embed")))
    np.testing.assert_equal(written, {key: 2 * source[key] for key in used})
    copy, cases = load(tmp_path / "copy"), golden(name, tmp_path)[0]
    assert {copy.network} == {tiny(name).network}
    np.testing.assert_equal(one_batch(copy, cases), one_batch(tiny(name), cases))


def test_a_written_encoder_keeps_the_tokenizers_casing_and_no_path(tmp_path):
    folder = copy_of("bert", tmp_path)
    paths = {"_name_or_path": "/home/owner", "tokenizer_file": "/home/owner/tokenizer.json"}
    edit_json(folder / "config.json", paths)
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False} | paths))
    load(folder).write(tmp_path / "copy")
    assert not any(b"/home/owner" in path.read_bytes() for path in (tmp_path / "copy").iterdir())
    assert json.loads((tmp_path / "copy" / "tokenizer_config.json").read_bytes()) == {"do_lower_case": False}


def test_an_encoder_written_by_an_earlier_version_loads():
    assert load(DATA / "model_v1_cap" / "encoder").network == tiny("bert").network


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("bert", "encoder.layer.1.output.dense.bias"),
        ("wav2vec2", "encoder.pos_conv_embed.conv.parametrizations.weight.original0"),
    ],
)
def test_a_missing_tensor_is_an_error(tmp_path, name, lost):
    folder = copy_of(name, tmp_path)
    edit_tensors(folder, lambda tensors: {key: value for key, value in tensors.items() if key != lost})
    with pytest.raises(ValueError, match=f"{name}: the tensor {lost} is missing"):
        load(folder)


def test_quantised_weights_are_refused(tmp_path):
    folder = copy_of("bert", tmp_path)
    edit_tensors(folder, lambda tensors: {name: value.astype(np.int8) for name, value in tensors.items()})
    with pytest.raises(ValueError, match="is int8"):
        load(folder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("bert/config.json", {"model_type": None}, "names no model type"),
        ("bert/config.json", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("bert/config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("bert/config.json", {"is_decoder": True}, "is_decoder"),
        ("bert/config.json", {"hidden_size": None}, "config.json .* hidden_size must be"),
        ("bert/config.json", {"num_attention_heads": 5}, "not a multiple"),
        ("bert/config.json", {"intermediate_size": 21}, "has shape"),
        ("bert/config.json", {"vocab_size": 30}, "do not fit the encoder's vocabulary"),
        ("bert/tokenizer.json", {"model": 7}, "not a usable tokenizer"),
        ("wav2vec2/config.json", {"add_adapter": True}, "add_adapter"),
        ("wav2vec2/config.json", {"adapter_attn_dim": 16}, "adapter_attn_dim"),
        ("wav2vec2/config.json", {"feat_extract_norm": "batch"}, "'batch'"),
        ("wav2vec2/config.json", {"conv_stride": [5]}, "differ in length"),
        ("wav2vec2/config.json", {"conv_dim": 8}, "conv_dim cannot be 8"),
        ("wav2vec2/preprocessor_config.json", {"sampling_rate": 0}, "sampling_rate"),
    ],
)
def test_a_checkpoint_that_we_would_compute_wrongly_is_refused_by_name(tmp_path, file, change, message):
    folder = copy_of(file.partition("/")[0], tmp_path)
    edit_json(tmp_path / file, change)
    with pytest.raises(ValueError, match=message):
        load(folder)


def assert_matches_transformers(encoder, sources, cases, inputs):
    import torch
    import transformers

    choices = [(encoder.depth,), (0, encoder.depth // 2)]
    found = {layers: states(encoder, cases, layers) for layers in choices}
    for source in sources:
        model = transformers.AutoModel.from_pretrained(source).eval()
        for row in range(len(cases)):
            with torch.no_grad():
                expected = torch.cat(model(**inputs(source, row), output_hidden_states=True).hidden_states)
            for layers in choices:
                error = np.abs(found[layers][row] - expected[list(layers)].mean(0).numpy()).max()
                print(f"{source}, row {row}, layers {layers}: {error:.1e}")
                assert error < 1e-4


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "long"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", True),
        ("FacebookAI/roberta-base", True),
        ("google-bert/bert-base-uncased", False),
        ("google-bert/bert-large-uncased", False),
    ],
)
def test_text_encoders_and_their_copies_match_transformers(tmp_path, name, long):
    import transformers

    def inputs(source, row):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        return tokenizer(*texts[row], truncation=True, max_length=512, return_tensors="pt")

    texts = [("It's charming: naïve, 好 🙂",), ("Who?", "Nobody.")] + long * [("so dull " * 400,)]
    encoder = load(name, max_tokens=512)
    encoder.write(tmp_path / "copy")
    assert_matches_transformers(encoder, (name, tmp_path / "copy"), texts, inputs)


@pytest.mark.pretrained
def test_wav2vec2_and_its_copy_match_transformers(tmp_path):
    import transformers

    def inputs(source, row):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
        return extractor(soundfile.read(paths[row])[0], sampling_rate=16_000, return_tensors="pt")

    name, paths = "facebook/wav2vec2-base-960h", [tmp_path / "short.wav", tmp_path / "long.wav"]
    for path, length in zip(paths, (16_123, 20_000), strict=True):
        time, noise = np.arange(length) / 16_000, np.random.default_rng(0).normal(0, 0.02, length)
        soundfile.write(path, 0.3 * np.sin(9 * time) * np.sin(900 * time * (1 + time)) + noise, 16_000)
    encoder = load(name)
    encoder.write(tmp_path / "copy")
    assert_matches_transformers(encoder, (name, tmp_path / "copy"), [(str(path),) for path in paths], inputs)
