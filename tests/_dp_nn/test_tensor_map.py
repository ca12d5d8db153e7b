import jax
import numpy as np
import pytest

from _dp_nn import tensor_map
from _dp_nn.tensor_map import Entry, TensorMap

Q, K, FIRST, SECOND = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
TENSORS = {"q.weight": Q, "k.weight": K, "layer.0": FIRST, "layer.1": SECOND}
PARAMS = {"qk": {"kernel": np.hstack([Q.T, K.T])}, "blocks": np.stack([FIRST.T, SECOND.T])}
MAP = TensorMap(
    {**tensor_map.dense("qk", "q", "k"), "blocks": Entry(("layer.{}",), axes=(1, 0), stacked=True)},
    unused=("pooler.",),
)


def test_tensors_are_joined_stacked_and_transposed_in_both_directions():
    tensors = TENSORS | {"pooler.weight": Q}
    np.testing.assert_equal(jax.device_get(MAP.load(tensors, PARAMS)), PARAMS)
    assert list(tensors) == ["pooler.weight"]
    np.testing.assert_equal(MAP.dump(PARAMS), TENSORS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer.1": None}, "layer.1 is missing"),
        ({"layer.2": Q}, "layer.2 belongs to a variant"),
        ({"k.weight": K.astype(np.int8)}, "k.weight is int8"),
        ({"q.weight": Q[:1], "k.weight": np.vstack([Q[1:], K])}, r"q.weight has shape \(1, 3\)"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(change, message):
    tensors = {name: tensor for name, tensor in (TENSORS | change).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        MAP.load(tensors, PARAMS)


def test_variables_are_read_back_only_into_the_same_tree(tmp_path):
    variables = {"params": PARAMS, "gain": np.float32(2)}
    tensor_map.write_variables(path := tmp_path / "a.safetensors", variables)
    np.testing.assert_equal(jax.device_get(tensor_map.read_variables(path, variables)), variables)
    for other in ({"params": PARAMS}, variables | {"more": Q}, variables | {"gain": Q}):
        with pytest.raises(ValueError, match=r"a\.safetensors is damaged or from another model"):
            tensor_map.read_variables(path, other)
