"""Two-timescale actor-critic: Algorithm 3 of the bilevel paper."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, RolloutBufferSamples

from sb3_twotimescale.checks import flag, number
from sb3_twotimescale.core.actor_critic import STOCK_ACTOR_CRITIC, ActorCritic
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.engines.losses import Loss
from sb3_twotimescale.schedules import PowerLaw, StepSize
from sb3_twotimescale.settings import DEFAULT, Default, setting


@documented
class TwoTimescaleA2C(ActorCritic, A2C):
    """A2C with a slow, projected actor ω and a fast critic θ, each with its own step size and gradient clipping::

        δ = r + γ V_θ(s′) − V_θ(s)
        θ ← θ + β δ ∇V_θ(s)        ω ← Π[ω + α δ ∇log π_ω(a|s)]

    It takes every argument of SB3's ``A2C``. A step size is a number, a function of the progress remaining, or a
    ``PowerLaw``.

    :param learning_rate: β, the step size of what only the critic uses.
    :param n_steps: the steps of each env in one rollout, which makes one update.
    :param use_rms_prop: whether the optimiser is RMSprop, and not Adam.
    :param rms_prop_eps: the ε in RMSprop's denominator.
    """

    STOCK_CLASS = A2C
    LOG_INTERVAL = 100
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(2e-3, power=0.6, offset=3e3),
        "actor_ratio": PowerLaw(0.5, power=0.3, offset=2e4),
        "n_steps": 20,
        "gae_lambda": 0.8,
        "ent_coef": 0.003,
        "use_rms_prop": True,
        "joint_clipping": False,
        "max_grad_norm": 0.5,
        "projection_radius": "auto",
        "scale_observations": True,
        "scale_values": True,
        "layer_norm": True,
    }
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "scale_values": False,
        "layer_norm": False,
        "n_steps": 5,
        "learning_rate": PowerLaw(1.2e-3, power=0.6, offset=3e4),
        "actor_ratio": PowerLaw(0.5, power=0.3, offset=3e4),
        "gae_lambda": 0.95,
        "ent_coef": 0.005,
        "use_rms_prop": False,
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "sb3": STOCK_ACTOR_CRITIC,
        "paper": {
            "learning_rate": PowerLaw(1e-3, power=0.6, offset=1e4),
            "actor_ratio": PowerLaw(1.0, power=0.3, offset=1e4),
            "n_steps": 1,
            "ent_coef": 0.0,
            "max_grad_norm": None,
            "policy_kwargs": {"optimizer_class": th.optim.SGD},
        },
    }

    rms_prop_eps: float = setting(number, 0, fixed=True)
    use_rms_prop: bool = setting(flag, fixed=True)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: StepSize | None = None,
        n_steps: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        ent_coef: float | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float | Default | None = DEFAULT,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str | None = None,
        use_masking: bool = False,
        actor_learning_rate: StepSize | None = None,
        joint_clipping: bool | None = None,
        projection_radius: float | str | Default | None = DEFAULT,
        scale_observations: bool | None = None,
        scale_values: bool | None = None,
        layer_norm: bool | None = None,
        engine: str = "auto",
    ) -> None:
        self._construct(locals())

    def compute_loss(self, batch: RolloutBufferSamples) -> Loss | th.Tensor:
        """−A log π(a|s), plus the entropy and value terms.

        :param batch: a whole rollout, whose values, advantages and returns have the shape (batch,)
        """
        values, log_prob, entropy, advantages = self.evaluate_batch(batch)
        policy_loss, entropy_loss = -(advantages * log_prob).mean(), -entropy.mean()
        value_loss = self.standardized(values - batch.returns).square().mean()
        return Loss(
            policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss,
            {"policy_loss": policy_loss, "entropy_loss": entropy_loss, "value_loss": value_loss},
        )

    def _passes(self) -> tuple[int, int | None]:
        """One update from the whole rollout."""
        return 1, None
