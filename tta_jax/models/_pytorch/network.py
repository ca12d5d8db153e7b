"""The network of a module that was exported from PyTorch."""

from typing import Any

from _dp_nn.graphs import export
from tta_jax._core.parameters import PyTree
from tta_jax.models._classifier import Tensors
from tta_jax.models._graph.network import GraphNetwork


class ExportedNetwork(GraphNetwork):
    """`model` is what `export.export` returned, and `stored` holds the tensors that it takes."""

    def __init__(
        self, model: Any, stored: Tensors, input_shape: tuple[int, ...], *, channels_first: bool
    ) -> None:
        graph, self._ties = export.with_weights(model, stored)
        super().__init__(graph, input_shape, channels_first=channels_first, stored=stored.keys())

    def tensors(self, params: PyTree) -> Tensors:
        tensors = super().tensors(params)
        return tensors | {name: tensors[used] for name, used in self._ties.items() if used in tensors}
