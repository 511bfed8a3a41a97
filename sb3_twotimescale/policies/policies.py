"""SB3's policies with a ``ValueHead``, Q-policies that can answer with their target, and how any policy acts."""

from typing import Any

import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from sb3_twotimescale.policies.interchange import StockCompatible
from sb3_twotimescale.policies.layers import RewardScale, Switchable, ValueHead


class ScaledNetwork(StockCompatible):
    """What lets a Q-network that ends in a ``ValueHead`` be saved and loaded without its policy."""

    def __init__(self, *args: Any, scale_values: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scale_values = False
        if scale_values:
            self.add_value_head()

    def add_value_head(self) -> None:
        layers: Any = [*self.children()][-1]
        layers[-1] = ValueHead.from_linear(layers[-1])
        self.scale_values = True

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"scale_values": self.scale_values}  # type: ignore[misc]


class ScaledQNetwork(ScaledNetwork, QNetwork):
    pass


class ScaledQuantileNetwork(ScaledNetwork, QuantileNetwork):
    pass


class TargetAnswers(Switchable, StockCompatible):
    """What our two Q-policies add to the stock ones, whose other arguments they take.

    ω answers only once training has made it follow θ: until then, and with imported weights, it may be far behind.

    :param scale_values: whether the networks end in a ``ValueHead``; False by default
    :param uses_target: whether ``predict`` asks the slow network ω, and not θ; False by default
    """

    NETWORK: str

    def __init__(self, *args: Any, scale_values: bool = False, uses_target: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scale_values, self.uses_target = scale_values, uses_target
        self._register_switch(active=False)
        for name in (self.NETWORK, f"{self.NETWORK}_target") if scale_values else ():
            getattr(self, name).add_value_head()

    def _make_network(self: Any, kind: type) -> Any:
        return kind(**self._update_features_extractor(self.net_args, features_extractor=None)).to(self.device)

    def answering_network(self) -> Any:
        return getattr(self, f"{self.NETWORK}_target" if self.uses_target and self.active else self.NETWORK)

    def _predict(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        return self.answering_network()._predict(obs, deterministic=deterministic)

    def get_stock_state_dict(self) -> dict[str, th.Tensor]:
        """SB3 predicts with the online network, so that gets the weights of the network that predicts here."""
        state = super().get_stock_state_dict()
        del state["is_active"]
        predicting = self.answering_network().get_stock_state_dict()
        return state | {f"{self.NETWORK}.{name}": value for name, value in predicting.items()}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"scale_values": self.scale_values, "uses_target": self.uses_target}
        return super()._get_constructor_parameters() | own  # type: ignore[misc]


class TwoTimescaleDQNPolicy(TargetAnswers, DQNPolicy):
    NETWORK = "q_net"

    def make_q_net(self) -> QNetwork:
        return self._make_network(ScaledQNetwork)


class TwoTimescaleQRDQNPolicy(TargetAnswers, QRDQNPolicy):
    NETWORK = "quantile_net"

    def make_quantile_net(self) -> QuantileNetwork:
        return self._make_network(ScaledQuantileNetwork)


def action_values(policy: Any, observations: Any, fast: bool = False) -> th.Tensor:
    """Q(s, ·) in shape (batch, actions), from the network that answers for any Q-policy, or else from θ."""
    if isinstance(policy, TargetAnswers) and not fast:
        values = policy.answering_network()(observations)
    else:
        values = (policy.quantile_net if isinstance(policy, QRDQNPolicy) else policy.q_net)(observations)
    return values.mean(1) if isinstance(policy, QRDQNPolicy) else values


def only_legal(values: th.Tensor, masks: th.Tensor) -> th.Tensor:
    """``values`` with −∞ for each illegal action."""
    return th.where(masks, values, -th.inf)


def policy_actions(policy: Any, observations: Any, deterministic: bool, masks: th.Tensor | None = None) -> th.Tensor:
    """Any policy's actions, before they are clipped or stretched to their bounds."""
    if masks is None:
        actions = policy._predict(observations, deterministic=deterministic)
    elif isinstance(policy, MaskableActorCriticPolicy):
        actions = policy._predict(observations, deterministic=deterministic, action_masks=masks)  # type: ignore[arg-type]
    else:
        actions = only_legal(action_values(policy, observations), masks).argmax(1)
    shape = policy.action_space.shape
    return actions if actions.ndim == 1 and not shape else actions.reshape(-1, *shape)


class ScaledValues(StockCompatible):
    """What our policies with an actor add to the stock ones, whose other arguments they take.

    :param scale_values: whether the critics end in a ``ValueHead``; False by default
    """

    def __init__(self, *args: Any, scale_values: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scale_values = scale_values
        if scale_values:
            self._add_value_heads()

    def _add_value_heads(self) -> None:
        self.value_net: Any = ValueHead.from_linear(self.value_net)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"scale_values": self.scale_values}  # type: ignore[misc]


class TwoTimescaleActorCriticPolicy(ScaledValues, ActorCriticPolicy):
    pass


class TwoTimescaleMaskablePolicy(ScaledValues, MaskableActorCriticPolicy):
    pass


class ScaledCritics(ScaledValues):
    """The same for a policy with several Q-networks and their targets."""

    def _add_value_heads(self: Any) -> None:
        for layers in (*self.critic.q_networks, *self.critic_target.q_networks):
            layers[-1] = ValueHead.from_linear(layers[-1])


class TwoTimescaleTD3Policy(ScaledCritics, TD3Policy):
    pass


class TwoTimescaleSACPolicy(ScaledCritics, SACPolicy):
    def _add_value_heads(self) -> None:
        super()._add_value_heads()
        self.reward_scale = RewardScale()
