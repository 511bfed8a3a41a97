"""Keeping a policy's optimiser true to its parameters, and giving each parameter its timescale."""

from typing import Any

import torch as th
from gymnasium import spaces

from sb3_twotimescale.engines.engine import release_distribution
from sb3_twotimescale.engines.trees import map_leaves


def follow_parameters(optimizer: th.optim.Optimizer, before: dict[str, th.Tensor], now: dict[str, th.Tensor]) -> None:
    """Point an optimiser at the parameters that have taken the place of its own, and move its state to their device.

    ``load_state_dict(assign=True)`` makes such parameters. torch alone would go on training the old ones.
    """
    known = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    successors = {old: now[name] for name, old in before.items() if name in now and now[name] not in known}
    for group in optimizer.param_groups:
        for i, old in enumerate(group["params"]):
            group["params"][i] = new = successors.get(old, old)
            state = optimizer.state.pop(old, {})
            for name, value in state.items():
                if isinstance(value, th.Tensor) and name != "step":
                    state[name] = value.to(new)
            if state and new.shape == old.shape:
                optimizer.state[new] = state


@th.inference_mode(False)
def critic_only(policy: Any) -> set[th.Tensor]:
    """The parameters that the value depends on and the policy doesn't, found by following a probe's gradients."""
    observation_space, action_space = policy.observation_space, policy.action_space
    parameters = list(policy.parameters())
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]

    def zeros(space: Any) -> th.Tensor:
        return th.zeros(2, *space.shape, device=policy.device)

    probe = map_leaves(zeros, getattr(observation_space, "spaces", observation_space))
    actions = zeros(action_space) if isinstance(action_space, spaces.Discrete) else zeros(action_space).flatten(1)
    with th.random.fork_rng([]), th.enable_grad():
        value, log_prob = map(_parameters_behind, policy.evaluate_actions(probe, actions)[:2])
    for parameter in frozen:
        parameter.requires_grad_(False)
    if hasattr(policy, "action_dist"):
        release_distribution(policy.action_dist)
    return value - log_prob


def _parameters_behind(output: th.Tensor) -> set[th.Tensor]:
    """The leaves of a tensor's autograd graph."""
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        new = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= new
        nodes += new
    return {node.variable for node in nodes if hasattr(node, "variable")}


def split_by_timescale(policy: Any) -> None:
    """Split each parameter group that has no ``timescale`` into a fast and a slow one."""
    groups = policy.optimizer.param_groups
    if all("timescale" in group for group in groups):
        return
    fast, unmarked = critic_only(policy), [group for group in groups if "timescale" not in group]
    sides = [
        {**group, "timescale": side, "params": [p for p in group["params"] if (p in fast) == (side == "fast")]}
        for side in ("fast", "slow")
        for group in unmarked
    ]
    groups[:] = [group for group in groups if "timescale" in group] + [group for group in sides if group["params"]]


def side_parameters(optimizer: th.optim.Optimizer, side: str) -> list[th.Tensor]:
    """The trainable parameters of the groups whose ``timescale`` is ``side``."""
    groups = (group for group in optimizer.param_groups if group.get("timescale") == side)
    return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]


def with_own_groups(state: dict[str, Any], policy: Any) -> dict[str, Any]:
    """An optimiser's state from a stock model, whose one group is in the order of ``parameters()``, split like ours."""
    groups, own_groups = state.get("param_groups", []), policy.optimizer.param_groups
    if len(groups) != 1 or "timescale" in groups[0] or "timescale" not in own_groups[0]:
        return state
    saved = dict(zip(policy.parameters(), groups[0]["params"], strict=True))
    split = [
        groups[0] | {"timescale": own["timescale"], "params": [saved[p] for p in own["params"]]} for own in own_groups
    ]
    return state | {"param_groups": split}
