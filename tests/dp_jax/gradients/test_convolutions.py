import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dp_jax._gradients import cpu_convolutions


@pytest.mark.parametrize(
    ("layouts", "groups", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), 1, {"window_strides": (1, 1), "padding": "SAME"}),
        (("NCHW", "OIHW", "NCHW"), 1, {"window_strides": (2, 1), "padding": [(2, -1), (0, 1)]}),
        (("NCHW", "OIHW", "NHWC"), 2, {"window_strides": (1, 2), "padding": "VALID", "rhs_dilation": (2, 1)}),
        (("NHWC", "HWIO", "NCHW"), 4, {"window_strides": (2, 2), "padding": "SAME"}),
        (("NWC", "WIO", "NWC"), 1, {"window_strides": (1,), "padding": [(1, 2)], "lhs_dilation": (2,)}),
        (("NWC", "OIW", "NWC"), 1, {"window_strides": (2,), "padding": "VALID", "rhs_dilation": (2,)}),
    ],
)
def test_a_convolution_and_those_of_its_gradients_equal_xlas_own(layouts, groups, options):
    random = np.random.default_rng(0)
    sizes = {"N": 2, "H": 8, "W": 9, "C": 4}, {"H": 3, "W": 2, "I": 4 // groups, "O": 8}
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
        found = jax.jit(lambda *both, params=equation.params: cpu_convolutions.convolve(*both, **params))(
            *operands
        )
        np.testing.assert_allclose(found, equation.primitive.bind(*operands, **equation.params), atol=1e-4)
