"""Finding the scales and shifts of a graph's normalisation layers by structure, whatever their names."""

from collections.abc import Iterator

from _dp_nn.graphs.graph import Node
from tta_jax.models._graph.wiring import LAYOUT, Wiring

OPERATORS = frozenset(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS"))
_ARITHMETIC = LAYOUT | {"Add", "Mul", "Neg", "Sub"}
_MOST_STEPS_TO_SHIFT = 4  # Keras computes x * gain + (shift - mean * gain), with reshapes in between


def layers(wiring: Wiring) -> dict[str, tuple[str, ...]]:
    """From the output of each normalisation layer to its weights: a scale, and a shift if it has one."""
    found: dict[str, tuple[str, ...]] = {}
    for node in wiring.graph.nodes:
        if node.op in OPERATORS and not wiring.weight(node, 0):  # NFNets standardise their kernels
            found[node.outputs[0]] = tuple(filter(None, (wiring.weight(node, 1), wiring.weight(node, 2))))
        elif node.op == "Mul":
            for scale, other in _vector_operands(wiring, node):
                if _standardises(wiring, maker := wiring.maker(other)):
                    found[node.outputs[0]] = (scale, *_shift_after(wiring, node, scale))
                    # Group norm is exported as instance norm with weights of one and zero, and then these.
                    if maker and maker.op == "InstanceNormalization":
                        found.pop(maker.outputs[0], None)
    return {output: weights for output, weights in found.items() if weights}


def _vector_operands(wiring: Wiring, node: Node) -> Iterator[tuple[str, str]]:
    """Each operand that is a weight with one value a channel, together with the other operand."""
    for position in (0, 1):
        if weight := wiring.weight(node, position):
            value = wiring.graph.constants[weight]
            if value.size == max(value.shape) > 1:
                yield weight, node.inputs[1 - position]


def _standardises(wiring: Wiring, node: Node | None) -> bool:
    """Whether the node gives a value that is divided by a standard deviation."""
    if node and node.op == "Mul":
        return any(_inverts_a_root(wiring, wiring.maker(name)) for name in node.inputs)
    if node and node.op in OPERATORS:  # with weights of its own, a later product is a layer scale
        return node.op == "InstanceNormalization" or not wiring.weight(node, 1)
    return _inverts_a_root(wiring, node)


def _inverts_a_root(wiring: Wiring, node: Node | None) -> bool:
    if node and node.op in ("Div", "Reciprocal"):
        divisor = wiring.maker(node.inputs[-1])
        return bool(divisor and divisor.op == "Sqrt" and _adds(wiring.maker(divisor.inputs[0])))
    if node and node.op == "Pow":
        exponent = wiring.graph.constants.get(wiring.origin(node.inputs[1]))
        return exponent is not None and bool((exponent == -0.5).all())
    return False


def _adds(node: Node | None) -> bool:
    """A norm adds its epsilon to the variance. Attention divides by the root of a width, and adds nothing."""
    return node is not None and node.op == "Add"


def _shift_after(wiring: Wiring, product: Node, scale: str) -> tuple[str, ...]:
    """The nearest vector of the scale's length that is added to the product, if there is one."""
    constants, nodes = wiring.graph.constants, [product]
    for _ in range(_MOST_STEPS_TO_SHIFT):
        nodes = [
            after for node in nodes for after in wiring.readers(node.outputs[0]) if after.op in _ARITHMETIC
        ]
        for node in nodes:
            if node.op in ("Add", "Sub"):
                for shift, _ in _vector_operands(wiring, node):
                    if constants[shift].size == constants[scale].size:
                        return (shift,)
    return ()


def biases(wiring: Wiring) -> dict[str, tuple[str, ...]]:
    """From the output of each convolution or dense layer to its bias, for a model with no norms."""
    found: dict[str, tuple[str, ...]] = {}
    for node in wiring.graph.nodes:
        if node.op in ("Conv", "Gemm") and (bias := wiring.weight(node, 2)):
            found[node.outputs[0]] = (bias,)
        elif node.op == "Add":
            for bias, other in _vector_operands(wiring, node):
                if (product := wiring.maker(other)) and product.op in ("Conv", "MatMul"):
                    found[node.outputs[0]] = (bias,)
    return found
