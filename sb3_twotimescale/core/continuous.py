"""Fast critics θ, a slow actor ω and slower targets: what SAC and TD3 share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_parameters_by_name

from sb3_twotimescale.checks import flag, integer, number
from sb3_twotimescale.core import action_noise as noises
from sb3_twotimescale.core.off_policy import PRIORITY_DEFAULTS, OffPolicy
from sb3_twotimescale.core.plan import Plan
from sb3_twotimescale.core.predicting import sampled_actions
from sb3_twotimescale.core.timescales import actor_step, relative_distance
from sb3_twotimescale.engines.losses import Loss
from sb3_twotimescale.engines.phases import Follow, Gradient, Phase, Project, Report, Step, optimized
from sb3_twotimescale.envs.finite import FLOAT32_MAX
from sb3_twotimescale.envs.observations import shifted
from sb3_twotimescale.loops.exploration import explore_box
from sb3_twotimescale.loops.off_policy import Exploration
from sb3_twotimescale.schedules import PowerLaw, StepSize, read_step_size
from sb3_twotimescale.settings import SlowStep, setting


class PresentStep(float):
    """A step size's present value, for code that takes it for a number."""

    law: StepSize


class ContinuousControl(OffPolicy):
    """β is ``learning_rate``, α is ``actor_learning_rate``, and the targets move by ``tau``."""

    SLOW_SETTING = "actor_learning_rate"
    LEAST_VALUE_RATE = 3e-4
    FOLLOWED: ClassVar[tuple[str, ...]]  # the networks that have a target
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(2e-3, power=0.6, offset=2e4),
        "actor_ratio": PowerLaw(0.5, power=0.3, offset=2e4),
        "tau": PowerLaw(2e-2, power=1.0, offset=1e5),
        "buffer_size": 1_000_000,
        "learning_starts": 100,
        "batch_size": 128,
        "train_freq": 1,
        "gradient_steps": 1,
        "n_steps": 3,
        "max_grad_norm": None,
        "projection_radius": "auto",
        **PRIORITY_DEFAULTS,
        "scale_observations": True,
        "scale_values": True,
        "layer_norm": True,
        "cut_returns": True,
        "exploration_steps": 10_000,
        "exploration_hold": 100,
        "exploration_noise": 0.0,
        "policy_kwargs": {"net_arch": [64, 64]},
    }
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(3e-4, power=0.6, offset=1e6),
        "actor_ratio": PowerLaw(1.0, power=0.3, offset=1e6),
        "tau": PowerLaw(5e-3, power=1.0, offset=1e6),
        "buffer_size": 100_000,
        "scale_values": False,
        "layer_norm": False,
        "policy_kwargs": {},
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "sb3": {"exploration_steps": 0, "exploration_noise": 0.0, "max_grad_norm": None, "projection_radius": None}
    }

    actor_learning_rate: Any = SlowStep()
    tau: Any = setting(read_step_size, 1.0)
    action_noise: Any = setting(noises.read_noise, optional=True)
    exploration_noise: float = setting(number, 0)
    exploration_steps: int = setting(integer, 0)
    exploration_hold: int = setting(integer, 1, 10**6)
    cut_returns: bool = setting(flag)

    actor: Any
    critic: Any
    critic_target: Any

    def compute_targets(self, batch: Any) -> th.Tensor:
        """What the critics learn to predict, in shape (batch, 1). No gradient is taken through it.

        :param batch: transitions whose dones, rewards and discounts (γⁿ) have the shape (batch, 1)
        """
        raise NotImplementedError

    def compute_actor_loss(self, batch: Any) -> Loss | th.Tensor:
        """The actor's loss, which sees the critics after their step.

        :param batch: the one that the critics have just learned from
        """
        raise NotImplementedError

    def _critics_loss(self, batch: Any, factor: float) -> Loss:
        """``factor`` times the sum of the critics' mean squared errors."""
        with th.no_grad():
            targets = self.compute_targets(batch)
        errors = self.standardized(th.cat(self.critic(batch.observations, batch.actions), 1) - targets)
        value = self.average(errors.square(), batch) * (factor * errors.shape[1])
        return Loss(value, targets=targets, priorities=errors)

    def _critic_phases(self) -> list[Phase]:
        parameters = [optimized(self.critic.optimizer)]
        gradient = Gradient(self, "compute_loss", parameters, "critic_loss", self.prioritized_replay)
        return [gradient, Step(self.critic.optimizer)]

    def _actor_phases(self, optimizers: Sequence[th.optim.Optimizer]) -> list[Phase]:
        gradient = Gradient(self, "compute_actor_loss", [*map(optimized, optimizers)], "actor_loss")
        return [gradient, *map(Step, optimizers)]

    def _target_phases(self) -> list[Phase]:
        return [Follow(getattr(self, f"{name}_target"), getattr(self, name)) for name in self.FOLLOWED]

    def _projection(self) -> list[Phase]:
        return [Project(self._slow_parameters())]

    # The timescales

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.policy.critic.optimizer, self.policy.actor.optimizer]

    def _step_name(self, optimizer: th.optim.Optimizer, group: dict[str, Any]) -> str:
        return self.SLOW_SETTING if optimizer is self.policy.actor.optimizer else "learning_rate"

    def _derived_slow_step(self) -> StepSize:
        return actor_step(self)

    def _slow_parameters(self) -> list[th.Tensor]:
        networks = [self.actor, *(getattr(self, f"{name}_target") for name in self.FOLLOWED)]
        return [*dict.fromkeys(parameter for network in networks for parameter in network.parameters())]

    def _fast_parameters(self) -> list[th.Tensor]:
        shared = set(self.actor.parameters())
        return [parameter for parameter in self.critic.parameters() if parameter not in shared]

    def _tracking_error(self) -> float:
        return relative_distance(self.critic, self.critic_target)

    def _target_step(self) -> float:
        return self._timescales.value("tau", self.tau.law if isinstance(self.tau, PresentStep) else self.tau)

    def _learn_from(self, batch: Any, due: bool) -> Report | None:
        return self._update(batch, self._target_step(), due)

    def _call_train(self, **arguments: Any) -> None:
        """A subclass's copy of SB3's ``train`` computes with ``tau``, which may be a power law."""
        if not self._plan.watched or type(self.tau) is float:
            return super()._call_train(**arguments)
        present = PresentStep(self._target_step())
        present.law, vars(self)["tau"] = self.tau, present
        try:
            return super()._call_train(**arguments)
        finally:
            if self.tau is present:
                vars(self)["tau"] = present.law

    def _finish_foreign_update(self) -> None:
        self._run.n_slow_steps += 1
        self._run_phases(self._projection)

    def _take_metrics(self, metrics: dict[str, float]) -> None:
        """An update that isn't due leaves the actor's as they were."""
        self._run.metrics = self._run.metrics | metrics

    def _record_metrics(self) -> None:
        super()._record_metrics()
        self.logger.record("timescale/target_step", self._target_step())

    # Construction

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super()._defaults(given)
        return defaults | {"exploration_noise": 0.0} if "action_noise" in given else defaults

    def _check_settings(self) -> None:
        super()._check_settings()
        space: Any = self.action_space
        if np.any(space.high.astype(np.float64) - space.low > FLOAT32_MAX):
            raise ValueError(
                f"Actions are rescaled from [-1, 1] to the action space, but the width of {space} overflows float32. "
                "Declare the bounds that the actions really have."
            )

    def _adopt_policy(self) -> None:
        self._create_aliases()  # type: ignore[attr-defined]
        super()._adopt_policy()
        for prefix, name in self._statistics_names():
            for suffix in ("", "_target"):
                statistics = get_parameters_by_name(getattr(self, name + suffix), ["running_"])
                setattr(self, f"{prefix}batch_norm_stats{suffix}", statistics)

    def _statistics_names(self) -> list[tuple[str, str]]:
        """SB3's prefixes for the lists of batch-norm statistics that a subclass's own ``train`` may use."""
        return [(f"{name}_" * (len(self.FOLLOWED) > 1), name) for name in self.FOLLOWED]

    def _excluded_save_params(self) -> list[str]:
        lists = [f"{prefix}batch_norm_stats{end}" for prefix, _ in self._statistics_names() for end in ("", "_target")]
        return [*super()._excluded_save_params(), *lists]

    # Exploring

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        """SB3 would restart the noise even if the episodes go on."""
        noise, held = noises.for_envs(self.action_noise, self.n_envs), self._run.held
        vars(self)["action_noise"] = None
        try:
            result = super()._setup_learn(*args, **kwargs)
        finally:
            vars(self)["action_noise"] = noise
        if self._run.held is not held:  # the episodes are new
            noises.restart_noise(noise, [*range(self.n_envs)])
        return result

    def _begin_episodes(self, observations: Any) -> None:
        super()._begin_episodes(observations)
        self._run.held_actions = np.zeros((self.n_envs, np.prod(self.action_space.shape or ())), np.float32)
        self._run.held_rewards = np.full(self.n_envs, np.nan, np.float32)
        noises.restart_noise(self.action_noise, [*range(self.n_envs)])

    def _checkpoint_extras(self) -> dict[str, Any]:
        return super()._checkpoint_extras() | {"action_noise": noises.get_noise_state(self.action_noise)}

    def _resume_extras(self, run: dict[str, Any]) -> None:
        super()._resume_extras(run)
        noises.set_noise_state(self.action_noise, run["action_noise"])

    def _get_warmup_end(self, learning_starts: int) -> int:
        return 0 if self.use_sde and self.use_sde_at_warmup else super()._get_warmup_end(learning_starts)

    def _epsilon(self, n_explored: Any) -> Any:
        """The share of random actions after the warm-up, for a number or an array."""
        if self._run.has_given_weights and not self._is_given("exploration_steps"):
            return 0.0
        return (n_explored < self.exploration_steps) * (1 - n_explored / (self.exploration_steps or 1))

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        """Each env's action, within its bounds and within [−1, 1]."""
        plan, run = self._plan or Plan(self, None), self._run
        warming_up = self.num_timesteps < self._get_warmup_end(learning_starts)
        if plan.stale:
            plan.refresh()
        if plan.predicts_itself and not warming_up:
            chosen = self.predict(shifted(self._last_obs, self._observation_start, 1), deterministic=False)[0]
            actions = np.array(self.policy.scale_action(chosen), np.float32, order="C")
        else:
            actions = np.ascontiguousarray(plan.evaluate(sampled_actions, self._last_obs, n_envs)[0], np.float32)
        epsilon = 1.0 if warming_up else self._epsilon(run.n_explored)
        options = (float(epsilon), self.exploration_hold, self.exploration_noise, run.held, run.held_actions)
        explore_box(self._stream.handle, *options, actions.reshape(-1))
        self._cut_returns()
        return self._finish_actions(actions, action_noise)

    def _finish_actions(self, actions: np.ndarray, action_noise: Any) -> tuple[np.ndarray, np.ndarray]:
        return super()._finish_actions(
            actions if action_noise is None else noises.add_noise(actions, action_noise), None
        )

    def _compiled_exploration(self, steps: int) -> Exploration:
        taken = self.n_envs * np.arange(steps)
        warming_up = self.num_timesteps + taken < self._get_warmup_end(self.learning_starts)
        epsilons = np.where(warming_up, 1.0, self._epsilon(self._run.n_explored + taken))
        shared, longest = super()._compiled_exploration(steps), np.full(steps, self.exploration_hold)
        return shared._replace(epsilons=epsilons, longest=longest, noise=self.exploration_noise)

    def _on_step(self) -> None:
        self._count_steps(1)

    def _count_steps(self, steps: int) -> None:
        self._run.n_explored += steps * self.n_envs
