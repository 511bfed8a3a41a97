"""Compilable ports of Gymnasium's classic-control envs, with the constants of a given instance."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs import classic_control as gym_envs
from numpy.typing import ArrayLike

from sb3_twotimescale.compiled import classic_control as equations
from sb3_twotimescale.compiled.env import CompilableEnv, Params


class PortSpec(NamedTuple):
    """The functions and parameters that reimplement one Gymnasium env class."""

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    observe: Callable[..., None] | None
    state_size: int
    attribute_names: str  # the space-separated attributes of the original env that become parameters
    get_extra_params: Callable[[Any], dict[str, float | bool]]  # reset options, and string options as booleans


CAR_ATTRIBUTE_NAMES = "min_position max_position max_speed goal_position goal_velocity"
PORT_SPECS: dict[type, PortSpec] = {
    gym_envs.CartPoleEnv: PortSpec(
        reset=equations.reset_cart_pole,
        step=equations.step_cart_pole,
        observe=None,
        state_size=4,
        attribute_names=(
            "gravity masspole total_mass length polemass_length force_mag tau x_threshold theta_threshold_radians"
        ),
        get_extra_params=lambda env: {
            "low": -0.05,
            "high": 0.05,
            "euler": env.kinematics_integrator == "euler",
            "sutton_barto_reward": bool(env._sutton_barto_reward),
        },
    ),
    gym_envs.PendulumEnv: PortSpec(
        reset=equations.reset_pendulum,
        step=equations.step_pendulum,
        observe=equations.observe_pendulum,
        state_size=3,
        attribute_names="max_speed max_torque dt g m l",
        get_extra_params=lambda env: {"x_init": math.pi, "y_init": 1.0},
    ),
    gym_envs.AcrobotEnv: PortSpec(
        reset=equations.reset_acrobot,
        step=equations.step_acrobot,
        observe=equations.observe_acrobot,
        state_size=4,
        attribute_names=(
            "dt LINK_LENGTH_1 LINK_MASS_1 LINK_MASS_2 LINK_COM_POS_1 LINK_COM_POS_2 LINK_MOI MAX_VEL_1 MAX_VEL_2 "
            "AVAIL_TORQUE torque_noise_max"
        ),
        get_extra_params=lambda env: {"low": -0.1, "high": 0.1, "book": env.book_or_nips != "nips"},
    ),
    gym_envs.MountainCarEnv: PortSpec(
        reset=equations.reset_car,
        step=equations.step_car,
        observe=None,
        state_size=2,
        attribute_names=f"{CAR_ATTRIBUTE_NAMES} force gravity",
        get_extra_params=lambda env: {"low": -0.6, "high": -0.4},
    ),
    gym_envs.Continuous_MountainCarEnv: PortSpec(
        reset=equations.reset_car,
        step=equations.step_continuous_car,
        observe=None,
        state_size=2,
        attribute_names=f"{CAR_ATTRIBUTE_NAMES} power min_action max_action",
        get_extra_params=lambda env: {"low": -0.6, "high": -0.4},
    ),
}


class PortedEnv(CompilableEnv):
    """A reimplementation of ``original``, which supplies only the spaces, the metadata and the rendering."""

    def __init__(
        self,
        original: gym.Env,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        *,
        state_size: int,
        params: Mapping[str, ArrayLike],
        observe: Callable[..., None] | None = None,
    ) -> None:
        spaces = (original.observation_space, original.action_space)
        super().__init__(reset, step, *spaces, state_size=state_size, params=params, observe=observe)
        self.original: Any = original
        self.draw = self._render_original
        self.render_mode = original.render_mode
        self.spec = original.spec
        self.metadata = original.metadata

    def _render_original(self, state: np.ndarray, params: Params) -> Any:
        for name, value in params._asdict().items():
            if hasattr(self.original, name):
                setattr(self.original, name, value.tolist())
        self.original.state = state.copy()
        if isinstance(self.original, gym_envs.PendulumEnv):
            self.original.state = state[:2].copy()
            self.original.last_u = np.float32(state[2]) or None
        return self.original.render()

    def close(self) -> None:
        self.original.close()


def make_classic_control_port(original: gym.Env) -> PortedEnv:
    spec = PORT_SPECS[type(original)]
    constants = {name: np.float64(getattr(original, name)) for name in spec.attribute_names.split()}
    params = constants | spec.get_extra_params(original)
    return PortedEnv(original, spec.reset, spec.step, state_size=spec.state_size, params=params, observe=spec.observe)
