"""Giving a user's torch code copies of its inputs, since it may modify them in place."""

from typing import Any

import torch as th
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_twotimescale.engines.recognition import is_library_class
from sb3_twotimescale.engines.trees import map_leaves


def clone_tensors(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, th.Tensor) else leaf, tree)


def clone_arguments(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook. It costs nothing in a fused program."""
    return clone_tensors(arguments)


def protect_extractor_inputs(policy: nn.Module) -> None:
    """If a policy has a user's module, give each features extractor its own copy of the observations.

    SB3 passes one float32 tensor to all networks. Its preprocessing of images makes a copy already.
    """
    if all(is_library_class(type(module)) for module in policy.modules()):
        return
    for module in policy.modules():
        if not isinstance(module, BaseFeaturesExtractor) or clone_arguments in module._forward_pre_hooks.values():
            continue
        if not is_image_space(module._observation_space):
            module.register_forward_pre_hook(clone_arguments, prepend=True)
