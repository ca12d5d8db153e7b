import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import dp_jax
from dp_jax._gradients.convolutions import cpu_forms


@pytest.mark.parametrize(
    ("layouts", "groups", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), 1, {"window_strides": (1, 1), "padding": "SAME"}),
        (("NCHW", "OIHW", "NCHW"), 1, {"window_strides": (2, 1), "padding": [(2, -1), (0, 1)]}),
        (("NCHW", "OIHW", "NHWC"), 2, {"window_strides": (1, 2), "padding": "VALID", "rhs_dilation": (2, 1)}),
        (("NHWC", "HWIO", "NCHW"), 4, {"window_strides": (2, 2), "padding": "SAME"}),
        (("NWC", "WIO", "NWC"), 1, {"window_strides": (1,), "padding": [(1, 2)], "lhs_dilation": (2,)}),
        (("NWC", "OIW", "NWC"), 1, {"window_strides": (2,), "padding": "VALID", "rhs_dilation": (2,)}),
        (("NCHW", "IOHW", "NCHW"), 1, {"window_strides": (3, 2), "padding": [(1, 3), (-1, 0)]}),
    ],
)
@pytest.mark.parametrize(("height", "width"), [(3, 2), (1, 1)])
def test_a_convolution_and_those_of_its_gradients_equal_xlas_own(layouts, groups, options, height, width):
    random = np.random.default_rng(0)
    sizes = {"N": 2, "H": 8, "W": 9, "C": 4}, {"H": height, "W": width, "I": 4 // groups, "O": 8}
    x, kernel = (
        np.float32(random.normal(size=[*map(size.get, axes)]))
        for size, axes in zip(sizes, layouts[:2], strict=True)
    )

    def loss(x, kernel):
        settings = options | {"dimension_numbers": layouts, "feature_group_count": groups}
        return jnp.sin(jax.lax.conv_general_dilated(x, kernel, **settings)).sum()

    program = jax.make_jaxpr(jax.grad(loss, (0, 1)))(x, kernel)
    equations = [
        equation for equation in program.eqns if equation.primitive is jax.lax.conv_general_dilated_p
    ]
    assert len(equations) == 3
    for equation in equations:
        operands = [np.float32(random.normal(size=atom.aval.shape)) for atom in equation.invars]
        found = jax.jit(lambda *both, params=equation.params: cpu_forms.convolve(*both, **params))(*operands)
        np.testing.assert_allclose(found, equation.primitive.bind(*operands, **equation.params), atol=1e-4)


def wide_network(kernels, x):
    """Its first two convolutions are wide enough for Winograd's form, and the second's kernel is computed."""
    settings = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    x = jax.lax.conv_general_dilated(x[None], kernels[0], (1, 1), [(1, 1), (2, 0)], **settings)
    x = jax.lax.conv_general_dilated(jnp.sin(x), kernels[1] - kernels[1].mean(), (1, 1), "VALID", **settings)
    return jnp.sin(jax.lax.conv_general_dilated(jnp.sin(x), kernels[2], (2, 2), "SAME", **settings)).sum()


@pytest.fixture
def wide():
    random = np.random.default_rng(0)
    return np.float32(random.normal(0, 0.04, (3, 3, 3, 64, 64))), np.float32(
        random.normal(size=(4, 7, 6, 64))
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_prepared_kernels_give_the_gradients_of_plain_autodiff(wide, devices):
    kernels, batch = wide
    unclipped = dp_jax.clipped_grad(
        wide_network, dp_jax.ClipOnly(clip_norm=1e9, batch_size=4), microbatch_size=1
    )
    total = jax.shard_map(
        lambda *both: jax.lax.psum(unclipped(*both).total, "data"),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:devices], ("data",)),
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
    )
    expected = jax.jit(jax.vmap(jax.grad(wide_network), (None, 0)))(kernels, batch).sum(axis=0)
    np.testing.assert_allclose(jax.jit(total)(kernels, batch), expected, atol=1e-5 * np.abs(expected).max())


def test_kernels_are_transformed_outside_the_loop_over_microbatches(wide):
    clipped = dp_jax.clipped_grad(wide_network, dp_jax.ClipOnly(clip_norm=1, batch_size=4), microbatch_size=2)
    (loop,) = (
        equation for equation in jax.make_jaxpr(clipped)(*wide).eqns if equation.primitive.name == "scan"
    )
    # Two convolutions forwards, and the second backwards.
    assert [atom.aval.shape for atom in loop.invars].count((16, 64, 64)) == 3


def convolved(kernel, x, padding, gap=1):
    return jax.lax.conv_general_dilated(
        x[None], kernel, (1,), [padding], (gap,), None, ("NWC", "WIO", "NWC")
    )[0]


@pytest.mark.optimised
@pytest.mark.parametrize(("size", "padding", "gap"), [(2, (-1, 1), 1), (4, (0, 2), 2), (4, (-1, 3), 3)])
def test_no_padding_lets_a_convolution_read_the_next_example(size, padding, gap):
    random = np.random.default_rng(0)
    kernel, batch = np.float32(random.normal(size=(size, 4, 3))), np.float32(random.normal(size=(3, 5, 4)))

    def loss(kernel, x):
        y = convolved(kernel, x, padding, gap)
        return jnp.sin(y).sum(), y

    spread = np.zeros((3, 4 * gap + 1 + padding[1], 4))
    spread[:, : 4 * gap + 1 : gap] = batch
    windows = np.lib.stride_tricks.sliding_window_view(spread[:, -padding[0] :], size, axis=1)
    _, found = jax.jit(dp_jax.clipped_grad(loss, dp_jax.ClipOnly(clip_norm=1, batch_size=3), has_aux=True))(
        kernel, batch
    )
    np.testing.assert_allclose(found, np.einsum("bpiw,wio->bpo", windows, kernel), atol=1e-5)


def test_negative_padding_that_cannot_be_rewritten_is_warned_of():
    def loss(kernel, x):
        return jax.lax.cond(x[0, 0] > 0, lambda: convolved(kernel, x, (-1, 1)).sum(), lambda: 0.0)

    clipped = dp_jax.clipped_grad(loss, dp_jax.ClipOnly(clip_norm=1, batch_size=3))
    with pytest.warns(UserWarning, match="negative padding"):
        jax.eval_shape(clipped, np.ones((2, 4, 3), np.float32), np.ones((3, 5, 4), np.float32))


def test_a_wide_convolution_may_have_no_output(wide):
    def loss(kernel, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "VALID", None, None, numbers).sum()

    kernels, batch = wide
    clipped = dp_jax.clipped_grad(loss, dp_jax.ClipOnly(clip_norm=1, batch_size=4))
    assert not jax.jit(clipped)(kernels[0], batch[:, :2, :2]).total.any()
