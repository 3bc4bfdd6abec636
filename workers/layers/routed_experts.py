"""Records which experts each token goes to, so that a trainer can replay the routing."""

import torch
from torch import Tensor


class RoutedExperts:
    def __init__(self, num_layers: int) -> None:
        self._num_layers = num_layers
        self._by_layer: dict[int, Tensor] = {}

    def record(self, layer_name: str, experts: Tensor) -> None:
        """`experts` is [num_tokens, top_k], and the name starts with `layers.INDEX`."""
        self._by_layer[int(layer_name.split(".")[1])] = experts

    def take(self) -> Tensor:
        """The last forward pass's: [num_tokens, num_layers * top_k] int32, 0 in dense layers."""
        by_layer, self._by_layer = self._by_layer, {}
        zeros = torch.zeros_like(next(iter(by_layer.values())))
        return torch.cat([by_layer.get(index, zeros) for index in range(self._num_layers)], dim=1)
