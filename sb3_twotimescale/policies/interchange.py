"""Exchanging weights and ``policy.save`` files with SB3's own policy classes."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch as th
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_twotimescale.policies.layers import RewardScale, Scaler, Switchable, ValueHead

OWN_ARGUMENTS = ("scale_values", "uses_target")  # the constructor arguments that SB3's classes lack
OWN_SECTION = "sb3_twotimescale"  # the key in a `policy.save` file that SB3's `load` ignores


class StockCompatible(nn.Module):
    """A mixin for SB3's policies and networks that have our layers."""

    _version = Switchable._version
    has_loaded_weights = False  # whether `load_state_dict` has changed a parameter since `pop_load_flags`

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As in torch. If the weights come from a network without one of our layers, that layer is deactivated."""
        switches = [
            f"{name}.is_active".lstrip(".")
            for name, module in self.named_modules(remove_duplicate=False)
            if isinstance(module, Switchable)
        ]
        changes_weights = any(
            not th.equal(parameter.cpu(), state_dict[name].cpu().to(parameter.dtype))
            for name, parameter in self.named_parameters()
            if isinstance(state_dict.get(name), th.Tensor)
        )
        metadata = getattr(state_dict, "_metadata", None)
        if not (changes_weights or metadata):  # the current parameters, which go with the current statistics
            buffers = {
                name: value
                for name, value in self.state_dict(keep_vars=True).items()
                if not isinstance(value, nn.Parameter)
            }
            state_dict = buffers | dict(state_dict)
        elif self._is_from_other_network(state_dict, strict, switches):
            state_dict = OrderedDict(dict.fromkeys(switches, th.zeros(())) | dict(state_dict))
            state_dict._metadata = metadata  # type: ignore[attr-defined]
        result = super().load_state_dict(state_dict, strict, assign)
        if changes_weights:
            self.has_loaded_weights = True
        return result

    def _is_from_other_network(self, state_dict: Mapping[str, Any], strict: bool, switches: list[str]) -> bool:
        """Whether missing ``switches`` mean that the source lacks those layers, and not that this is a subset."""
        scalers = [module for module in self.modules() if isinstance(module, Scaler)]
        has_statistics = any(scaler.count > 0 for scaler in scalers)
        has_switches = any(switch in state_dict for switch in switches)
        metadata = getattr(state_dict, "_metadata", None)
        if strict:
            is_complete = all(name in state_dict for name, _ in self.named_parameters())
            if is_complete and has_statistics and not has_switches and not metadata:
                raise ValueError(
                    "`state_dict` has no running statistics, so it may hold this network's own parameters or a stock "
                    "network's. For its own, pass `strict=False` (`exact_match=False` to `set_parameters`). For a "
                    "stock network's, pass the unchanged result of its `state_dict()`, or load into a new model."
                )
            return is_complete
        if has_switches:
            return False
        if metadata:
            return metadata.get("", {}).get("version") == nn.Module._version
        return bool(scalers) and not has_statistics  # an untrained network's only own weights are the current ones

    def get_stock_state_dict(self) -> dict[str, th.Tensor]:
        """The weights that give the same outputs in the stock class, whose output layers are plain ``Linear``s."""
        state = dict(self.state_dict())
        for prefix, module in self.named_modules():
            if isinstance(module, ValueHead | RewardScale):
                for name, _ in module.named_buffers():
                    del state[f"{prefix}.{name}"]
            if isinstance(module, ValueHead) and module.active:
                state[f"{prefix}.weight"] = module.weight.detach() * module.scale
                state[f"{prefix}.bias"] = module.bias.detach() * module.scale + module.mean
        return state

    def save(self: Any, path: str) -> None:
        """Write a file that both this class's ``load`` and the stock class's can read."""
        arguments = self._get_constructor_parameters()
        stock_arguments = {name: value for name, value in arguments.items() if name not in OWN_ARGUMENTS}
        own_section = {"state_dict": self.state_dict(), "data": arguments}
        th.save({"state_dict": self.get_stock_state_dict(), "data": stock_arguments, OWN_SECTION: own_section}, path)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Any:
        """Read a file from ``save``. As in SB3, this unpickles it."""
        device = get_device(device)
        contents = th.load(path, map_location=device, weights_only=False)
        section = contents.get(OWN_SECTION, contents)
        network = cls(**section["data"])
        network.load_state_dict(section["state_dict"])
        return network.to(device)


def pop_load_flags(policy: nn.Module) -> bool:
    """Whether ``load_state_dict`` has changed the policy or a network that isn't a target, since the last call."""
    names = [name for name, module in policy.named_modules() if vars(module).pop("has_loaded_weights", False)]
    return any(not name.endswith("_target") for name in names)
