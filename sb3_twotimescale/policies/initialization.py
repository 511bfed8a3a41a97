"""Checks that tell initial weights from weights that were trained before they reached the model.

Trained weights define a function of the env's raw observations, which the model must preserve and act on. An
initialisation doesn't, whether it is the constructor's or the user's.
"""

import zlib

import torch as th
from torch import nn

Checksums = dict[str, int]  # by parameter name


def _compute_checksum(parameter: th.Tensor) -> int:
    return zlib.crc32(parameter.detach().float().cpu().contiguous().numpy().data)


def compute_checksums(policy: nn.Module) -> Checksums:
    return {name: _compute_checksum(parameter) for name, parameter in policy.named_parameters()}


def _get_constant_biases(layers: list[nn.Linear]) -> set[float]:
    """The values of the biases that have several equal entries, and 0."""
    biases = [layer.bias for layer in layers if layer.bias is not None and layer.bias.numel() > 1]
    return {0.0} | {bias[0].item() for bias in biases if bias.min() == bias.max()}


def _is_initializer_output(layer: nn.Linear, constant_biases: set[float]) -> bool:
    """Whether a layer has a constant bias, or lies within the range of torch's default initialiser.

    Gradient steps destroy the first property at once, and the second within a few updates.
    """
    bound = layer.in_features**-0.5
    if all(parameter.abs().max() <= bound for parameter in layer.parameters()):
        return True
    return layer.bias is not None and any(bool((layer.bias == value).all()) for value in constant_biases)


class WeightHistory:
    """Compares a policy's parameters with those that its constructor drew.

    :param checksums: from ``compute_checksums``, at construction
    """

    def __init__(self, policy: nn.Module, checksums: Checksums) -> None:
        self._changed = {
            parameter
            for name, parameter in policy.named_parameters()
            if _compute_checksum(parameter) != checksums.get(name)
        }

    def is_changed(self, parameter: th.Tensor) -> bool:
        return parameter in self._changed

    def is_trained(self, network: nn.Module) -> bool:
        """Whether some layer has changed in all its parameters, and is not the output of an initialiser."""
        layers = [layer for layer in get_linear_layers(network) if self._changed.issuperset(layer.parameters())]
        constant_biases = _get_constant_biases(layers)
        return not all(_is_initializer_output(layer, constant_biases) for layer in layers)


def get_linear_layers(network: nn.Module) -> list[nn.Linear]:
    return [module for module in network.modules() if isinstance(module, nn.Linear)]
