"""Two-timescale proximal policy optimisation."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, RolloutBufferSamples
from stable_baselines3.common.utils import FloatSchedule

from sb3_twotimescale.checks import integer, number
from sb3_twotimescale.core.actor_critic import STOCK_ACTOR_CRITIC, ActorCritic
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.engines.losses import Loss
from sb3_twotimescale.schedules import PowerLaw, StepSize, read_step_size
from sb3_twotimescale.settings import DEFAULT, Default, setting

ROLLOUT, SHORTEST_ROLLOUT = 2048, 64  # the default steps of all envs together, and the least for each


def _read_clip_range(name: str, value: Any) -> FloatSchedule:
    """A function of the progress remaining, as SB3 keeps it."""
    return FloatSchedule(read_step_size(name, value) if callable(value) else number(name, value, 0))  # type: ignore[arg-type]


@documented
class TwoTimescalePPO(ActorCritic, PPO):
    """PPO with a slow, projected actor and a fast critic, each with its own step size and gradient clipping::

        ρ = π_ω(a|s) / π_old(a|s)
        θ ← θ − β ∇(V_θ(s) − return)²        ω ← Π[ω + α ∇min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)]

    It takes every argument of SB3's ``PPO``. A step size is a number, a function of the progress remaining, or a
    ``PowerLaw``, which counts minibatches.

    :param learning_rate: β, the step size of what only the critic uses.
    :param n_steps: the steps of each env in one rollout. None shares about 2,048 among the envs, in 64s.
    :param n_epochs: the passes over each rollout.
    :param clip_range: ε, as a number or a function of the progress remaining.
    :param clip_range_vf: how far the value may move from that of the rollout, in the same forms; None for no limit.
    :param target_kl: end a rollout's updates once the policy has moved 1.5 times this far; None for no limit.
    """

    STOCK_CLASS = PPO
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(2e-3, power=0.6, offset=2e4),
        "actor_ratio": PowerLaw(0.3, power=0.3, offset=2e4),
        "n_steps": None,
        "batch_size": 64,
        "n_epochs": 10,
        "clip_range": 0.2,
        "ent_coef": 0.0,
        "joint_clipping": False,
        "max_grad_norm": 0.5,
        "projection_radius": "auto",
        "scale_observations": True,
        "scale_values": True,
        "layer_norm": False,
    }
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "scale_values": False,
        "learning_rate": PowerLaw(5e-4, power=0.6, offset=1e5),
        "actor_ratio": PowerLaw(0.5, power=0.3, offset=1e5),
        "n_steps": 128,
        "batch_size": 256,
        "n_epochs": 4,
        "clip_range": 0.1,
        "ent_coef": 0.01,
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"sb3": STOCK_ACTOR_CRITIC}

    batch_size: int = setting(integer, 1)
    n_epochs: int = setting(integer, 1)
    clip_range: Any = setting(_read_clip_range)
    clip_range_vf: Any = setting(_read_clip_range, optional=True)
    target_kl: float | None = setting(number, 0, above=True, optional=True)
    current_clip_range: float
    current_clip_range_vf: float | None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: StepSize | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Callable[[float], float] | None = None,
        clip_range_vf: float | Callable[[float], float] | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float | Default | None = DEFAULT,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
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
        """The clipped surrogate, plus the entropy and value terms.

        :param batch: a minibatch, whose values, advantages and returns have the shape (batch,)
        """
        values, log_prob, entropy, advantages = self.evaluate_batch(batch)
        log_ratio, epsilon = log_prob - batch.old_log_prob, self.current_clip_range
        ratio = log_ratio.exp()
        policy_loss = -th.min(advantages * ratio, advantages * ratio.clamp(1 - epsilon, 1 + epsilon)).mean()
        if (limit := self.current_clip_range_vf) is not None:
            values = batch.old_values + (values - batch.old_values).clamp(-limit, limit)
        value_loss, entropy_loss = self.standardized(values - batch.returns).square().mean(), -entropy.mean()
        metrics = {"policy_gradient_loss": policy_loss, "value_loss": value_loss, "entropy_loss": entropy_loss}
        with th.no_grad():
            metrics["approx_kl"] = (ratio - 1 - log_ratio).mean()
            metrics["clip_fraction"] = ((ratio - 1).abs() > epsilon).float().mean()
        too_far = None if self.target_kl is None else metrics["approx_kl"] > 1.5 * self.target_kl
        return Loss(policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss, metrics, stop=too_far)

    def _passes(self) -> tuple[int, int | None]:
        return self.n_epochs, self.batch_size

    def _schedules(self) -> list[Any]:
        return [self.clip_range, self.clip_range_vf]

    def _read_schedules(self) -> None:
        """Evaluate both schedules, as ``current_clip_range`` and ``current_clip_range_vf``."""
        for name in ("clip_range", "clip_range_vf"):
            schedule = getattr(self, name)
            setattr(self, f"current_{name}", self._timescales.value(name, schedule) if callable(schedule) else None)

    def _on_setting(self, name: str) -> None:
        super()._on_setting(name)
        if name in ("clip_range", "clip_range_vf") and "policy" in vars(self):
            self._read_schedules()

    def _setup_model(self) -> None:
        super()._setup_model()
        self._read_schedules()

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        n_envs = 2 if given["env"] is None else given["env"].num_envs
        if given["normalize_advantage"] and (given.get("batch_size") == 1 or given.get("n_steps") == n_envs == 1):
            raise ValueError("`normalize_advantage` needs more than one sample: raise `n_steps` or `batch_size`")
        defaults = super()._defaults(given)
        if defaults["n_steps"] is None:
            defaults["n_steps"] = max(ROLLOUT // n_envs // SHORTEST_ROLLOUT, 1) * SHORTEST_ROLLOUT
        elif given.get("preset") is None and "n_steps" not in given:
            defaults["batch_size"] = min(defaults["batch_size"], defaults["n_steps"] * n_envs)
        return defaults

    def _record_training(self) -> None:
        super()._record_training()
        self.logger.record("train/clip_range", self.current_clip_range)
        if self.current_clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", self.current_clip_range_vf)
