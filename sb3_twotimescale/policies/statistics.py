"""Starting and updating all the running statistics in a policy."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch as th
from stable_baselines3.common.policies import BaseModel
from torch import nn

from sb3_twotimescale.policies.initialization import WeightHistory, get_linear_layers
from sb3_twotimescale.policies.layers import Changes, InputScaler, RewardScale, Scaler, Switchable, ValueHead
from sb3_twotimescale.policies.policies import TargetAnswers

Layer = TypeVar("Layer", bound=Switchable)

MAX_HORIZON = 1e4  # the bound on 1 / (1 − γ) in the largest possible return
MAX_REWARD_GROWTH = 10.0  # the factor by which one step can raise the confirmed reward
TARGET_MARGIN = 2.0  # keeps the targets of a critic that overestimates below `target_limit`


def get_active_layers(network: nn.Module, cls: type[Layer]) -> list[Layer]:
    return [module for module in network.modules() if isinstance(module, cls) and module.active]


def compute_value_bound(max_reward: float, gamma: float) -> float:
    """The largest discounted sum of rewards whose magnitude is at most ``max_reward``."""
    return max_reward / max(1 - gamma, 1 / MAX_HORIZON)


def compute_confirmed_reward(confirmed_reward: float, reward: float) -> float:
    """The largest reward magnitude that is no isolated outlier, after a step with the magnitude ``reward``."""
    if confirmed_reward == 0:
        return reward
    return max(confirmed_reward, min(reward, MAX_REWARD_GROWTH * confirmed_reward))


def compute_target_limit(confirmed_reward: float, gamma: float) -> float:
    return TARGET_MARGIN * compute_value_bound(confirmed_reward, gamma)


class NetworkPair(NamedTuple):
    online: nn.Module
    target: nn.Module | None


def get_network_pairs(policy: nn.Module) -> list[NetworkPair]:
    """The networks that take observations, with their targets. An actor-critic policy is a single network."""
    networks = {name: child for name, child in policy.named_children() if isinstance(child, BaseModel)}
    names = [name for name in networks if not name.endswith("_target")]
    return [NetworkPair(networks[name], networks.get(f"{name}_target")) for name in names] or [
        NetworkPair(policy, None)
    ]


def _get_input_scalers(network: nn.Module) -> list[tuple[str | None, InputScaler]]:
    """A network's input scalers, each with its key in a Dict observation or None."""
    found = []
    for module in network.modules():
        parts = module.items() if isinstance(module, nn.ModuleDict) else [(None, getattr(module, "flatten", None))]
        found += [(key, part) for key, part in parts if isinstance(part, InputScaler)]
    return found


def _copy_changes(changes: Changes, layers: Sequence[nn.Module]) -> Changes:
    """Extend changes to the buffers of ``layers[0]`` to the same buffers of the other ``layers``."""
    names = {id(buffer): name for name, buffer in layers[0].named_buffers()}
    return [(layer.get_buffer(names[id(buffer)]), value) for layer in layers for buffer, value in changes]


def _has_hidden_layers(policy: Any) -> bool:
    net_arch = getattr(policy, "net_arch", None)
    return (net_arch.get("pi") if isinstance(net_arch, dict) else net_arch) != []


def _get_switches(network: nn.Module) -> list[bool]:
    return [module.active for module in network.modules() if isinstance(module, Switchable)]


class InputGroup(NamedTuple):
    key: str | None
    scalers: list[InputScaler]  # that of an online network, then that of its target
    networks: list[nn.Module]  # the online networks that read it


class RunningStatistics:
    """The statistics of a policy that are to be updated. Those of a network with a frozen layer are left out.

    :param trainable: the parameters that updates change
    :param updates_targets: False if the target networks are frozen
    :param min_value_rate: the lowest weight of a batch in the values' statistics, which must follow the policy
    """

    def __init__(
        self, policy: nn.Module, trainable: Collection[th.Tensor], updates_targets: bool, min_value_rate: float
    ) -> None:
        self._policy = policy
        self._min_value_rate = min_value_rate
        self._pairs = get_network_pairs(policy)

        groups: dict[InputScaler, InputGroup] = {}
        for online, target in self._pairs:
            copies = dict(_get_input_scalers(target)) if target is not None and updates_targets else {}
            for key, scaler in _get_input_scalers(online):
                group = groups.setdefault(scaler, InputGroup(key, [scaler], []))
                group.networks.append(online)
                if key in copies:
                    group.scalers.append(copies[key])

        def is_trainable(layers: list[Any]) -> bool:
            # Pruning replaces `weight` with a computed attribute, and keeps the parameter as `weight_orig`.
            return all(parameter in trainable for layer in layers for parameter in layer.parameters())

        self._input_groups = [
            group
            for scaler, group in groups.items()
            if scaler.active and all(is_trainable(get_linear_layers(network)) for network in group.networks)
        ]
        online_heads = [head for pair in self._pairs for head in get_active_layers(pair.online, ValueHead)]
        self._all_heads = get_active_layers(policy, ValueHead)
        self._heads = self._all_heads if updates_targets else online_heads
        if not (is_trainable(online_heads) and all("weight" in head._parameters for head in self._heads)):
            self._heads = []
        self._reward_scales = get_active_layers(policy, RewardScale) if trainable else []

    def is_pending(self) -> bool:
        """Whether ``start`` must be called before the policy acts or is updated."""
        layers: list[Scaler] = [*(group.scalers[0] for group in self._input_groups), *self._heads, *self._reward_scales]
        has_inactive_target = isinstance(self._policy, TargetAnswers) and not self._policy.active
        return has_inactive_target or not all(layer.has_started() for layer in layers)

    def start(self, history: WeightHistory) -> None:
        """Start the statistics. A network with trained weights keeps its function, and hence raw inputs."""

        def is_trained(network: nn.Module) -> bool:
            if _has_hidden_layers(self._policy):
                return history.is_trained(network)
            return any(history.is_changed(layer.weight) for layer in get_linear_layers(network))  # a linear controller

        trained_networks = [pair.online for pair in self._pairs if is_trained(pair.online)]
        self._synchronize_targets(trained_networks, history)
        for _, scalers, networks in self._input_groups:
            if not scalers[0].has_started():
                for scaler in scalers:
                    if any(network in trained_networks for network in networks):
                        scaler.set_active(False)
                    else:
                        scaler.start()
        for pair in self._pairs:
            self._start_heads(pair, pair.online in trained_networks, history)
        for reward_scale in self._reward_scales:
            if not reward_scale.has_started():
                reward_scale.start()

    def _synchronize_targets(self, trained_networks: list[nn.Module], history: WeightHistory) -> None:
        """Copy an online network that was given weights to its target, unless that was given its own."""
        policy = self._policy
        starts_predicting = isinstance(policy, TargetAnswers) and policy.uses_target and not policy.active
        for online, target in self._pairs:
            if target is not None and online in trained_networks:
                is_outdated = not history.is_trained(target) or _get_switches(online) != _get_switches(target)
                if is_outdated or starts_predicting:
                    target.load_state_dict(online.state_dict())
        if isinstance(policy, TargetAnswers):
            policy.set_active(True)

    def _start_heads(self, pair: NetworkPair, is_trained: bool, history: WeightHistory) -> None:
        heads = [head for network in pair if network is not None for head in get_active_layers(network, ValueHead)]
        heads = [head for head in heads if head in self._heads and not head.has_started()]
        if not heads:
            return
        has_new_weight = history.is_changed(heads[0].weight)
        has_chosen_bias = history.is_changed(heads[0].bias) and not has_new_weight  # such as an optimistic one
        for head in heads:
            head.start()
            if not (has_chosen_bias or (is_trained and has_new_weight)):
                head.zero_values()

    def compute_update(self, batch: Any, targets: th.Tensor | None) -> Changes:
        """The next statistics, from a batch and the value targets of its loss. A rollout's targets are its returns."""
        return self._compute_input_update(batch.observations) + self._compute_value_update(batch, targets)

    def _compute_input_update(self, observations: Any) -> Changes:
        changes: Changes = []
        for key, scalers, _ in self._input_groups:
            inputs = observations if key is None else observations[key]
            changes += _copy_changes(scalers[0].compute_update(inputs), scalers)
        return changes

    def _compute_value_update(self, batch: Any, targets: th.Tensor | None) -> Changes:
        min_rate = self._min_value_rate
        is_replay = hasattr(batch, "discounts")
        if not is_replay:
            targets = batch.returns
        changes: Changes = []
        for layer in self._reward_scales:
            rewards = self._all_heads[0].clip_outliers(batch.rewards) if self._all_heads else batch.rewards
            changes += layer.compute_update(rewards, min_rate)
        if targets is None or not self._heads:
            return changes + [change for head in self._all_heads for change in head.compute_update_without_targets()]
        value_bound = self._heads[0].value_bound
        if is_replay:  # for a rollout, the model sets the bound
            returns = batch.rewards.abs() / (1 - batch.discounts).clamp(min=1 / MAX_HORIZON)
            value_bound = th.maximum(value_bound, returns.max())
        # From a replay buffer, the first targets are rewards, which may all be equal, and later ones are larger by a
        # whole reward. Without `starts_wide`, those errors would be huge, and Adam would stall after them.
        updates = self._heads[0].compute_update(targets, value_bound, min_rate, starts_wide=is_replay)
        (_, mean), (_, scale), *_ = updates
        for head in self._heads:
            changes += head.compute_rescaling(mean, scale)
        return changes + _copy_changes(updates, self._heads)
