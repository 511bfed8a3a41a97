"""The equations of Gymnasium's five classic-control envs.

Each entry of ``params`` is named after the corresponding attribute or reset option of Gymnasium's env. Random numbers
are sampled in Gymnasium's order, so the same seed gives the same episodes.
"""

import math

import numpy as np
from numpy.random import Generator

from sb3_twotimescale.compiled.env import Params

Vector = tuple[float, float, float, float]


def clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


def sample_uniform(rng: Generator, low: float, high: float) -> float:
    return low + (high - low) * rng.random()  # equal to `rng.uniform`, which takes longer to compile


def reset_cart_pole(state: np.ndarray, params: Params, rng: Generator) -> None:
    """``state`` is (cart position, cart velocity, pole angle, pole angular velocity)."""
    for i in range(4):
        state[i] = sample_uniform(rng, params.low, params.high)


def step_cart_pole(state: np.ndarray, action: int, params: Params, rng: Generator) -> tuple[float, bool]:
    velocity = state[1]
    angular_velocity = state[3]
    sin = math.sin(state[2])
    cos = math.cos(state[2])
    force = (2 * action - 1) * params.force_mag
    force_per_mass = (force + params.polemass_length * (angular_velocity * angular_velocity) * sin) / params.total_mass
    effective_length = params.length * (4 / 3 - params.masspole * (cos * cos) / params.total_mass)
    angular_acceleration = (params.gravity * sin - cos * force_per_mass) / effective_length
    acceleration = force_per_mass - params.polemass_length * angular_acceleration * cos / params.total_mass

    state[1] += params.tau * acceleration
    state[3] += params.tau * angular_acceleration
    state[0] += params.tau * (velocity if params.euler else state[1])
    state[2] += params.tau * (angular_velocity if params.euler else state[3])
    terminated = abs(state[0]) > params.x_threshold or abs(state[2]) > params.theta_threshold_radians
    reward = (-1.0 if terminated else 0.0) if params.sutton_barto_reward else 1.0
    return reward, terminated


def reset_pendulum(state: np.ndarray, params: Params, rng: Generator) -> None:
    """``state`` is (angle from upright, angular velocity, last torque). The torque is only used for rendering."""
    state[0] = sample_uniform(rng, -params.x_init, params.x_init)
    state[1] = sample_uniform(rng, -params.y_init, params.y_init)


def step_pendulum(state: np.ndarray, action: np.ndarray, params: Params, rng: Generator) -> tuple[float, bool]:
    angle = state[0]
    velocity = state[1]
    torque = clip(np.float64(action[0]), -params.max_torque, params.max_torque)
    wrapped_angle = (angle + math.pi) % math.tau - math.pi
    acceleration = 1.5 * params.g / params.l * math.sin(angle) + 3 * torque / (params.m * params.l * params.l)

    state[1] = clip(velocity + params.dt * acceleration, -params.max_speed, params.max_speed)
    state[0] = angle + params.dt * state[1]
    state[2] = torque
    cost = wrapped_angle * wrapped_angle + 0.1 * velocity * velocity + 0.001 * torque * torque
    return -cost, False


def observe_pendulum(state: np.ndarray, observation: np.ndarray, params: Params) -> None:
    observation[0] = math.cos(state[0])
    observation[1] = math.sin(state[0])
    observation[2] = state[1]


def reset_acrobot(state: np.ndarray, params: Params, rng: Generator) -> None:
    """``state`` is (upper angle, lower angle, upper angular velocity, lower angular velocity)."""
    for i in range(4):
        state[i] = np.float32(sample_uniform(rng, params.low, params.high))


def compute_acrobot_derivative(state: np.ndarray, slope: Vector, time: float, torque: float, params: Params) -> Vector:
    """Return the time derivative at ``state + time * slope``, by the equations in Sutton and Barto's book."""
    upper_angle = state[0] + time * slope[0]
    lower_angle = state[1] + time * slope[1]
    upper_velocity = state[2] + time * slope[2]
    lower_velocity = state[3] + time * slope[3]

    coupling = params.LINK_MASS_2 * params.LINK_LENGTH_1 * params.LINK_COM_POS_2
    cos_coupling = coupling * math.cos(lower_angle)
    sin_coupling = coupling * math.sin(lower_angle)
    lower_inertia = params.LINK_MASS_2 * params.LINK_COM_POS_2 * params.LINK_COM_POS_2 + params.LINK_MOI
    upper_moment = params.LINK_MASS_1 * params.LINK_COM_POS_1
    lower_moment = params.LINK_MASS_2 * params.LINK_LENGTH_1
    upper_inertia = upper_moment * params.LINK_COM_POS_1 + lower_moment * params.LINK_LENGTH_1 + params.LINK_MOI
    total_inertia = upper_inertia + lower_inertia + 2 * cos_coupling
    cross_inertia = lower_inertia + cos_coupling

    lower_load = 9.8 * params.LINK_MASS_2 * params.LINK_COM_POS_2 * math.sin(upper_angle + lower_angle)
    upper_load = 9.8 * (upper_moment + lower_moment) * math.sin(upper_angle) + lower_load
    upper_load -= sin_coupling * lower_velocity * (lower_velocity + 2 * upper_velocity)
    centrifugal_load = params.book * sin_coupling * upper_velocity * upper_velocity

    lower_acceleration = torque + cross_inertia / total_inertia * upper_load - centrifugal_load - lower_load
    lower_acceleration /= lower_inertia - cross_inertia * cross_inertia / total_inertia
    upper_acceleration = -(cross_inertia * lower_acceleration + upper_load) / total_inertia
    return upper_velocity, lower_velocity, upper_acceleration, lower_acceleration


def step_acrobot(state: np.ndarray, action: int, params: Params, rng: Generator) -> tuple[float, bool]:
    torque = params.AVAIL_TORQUE[action]
    if params.torque_noise_max > 0:
        torque += sample_uniform(rng, -params.torque_noise_max, params.torque_noise_max)

    # One step of the fourth-order Runge-Kutta method.
    k1 = compute_acrobot_derivative(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque, params)
    k2 = compute_acrobot_derivative(state, k1, params.dt / 2, torque, params)
    k3 = compute_acrobot_derivative(state, k2, params.dt / 2, torque, params)
    k4 = compute_acrobot_derivative(state, k3, params.dt, torque, params)
    for i in range(4):
        state[i] += params.dt / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])

    for i in range(2):
        state[i] -= math.tau * np.rint(state[i] / math.tau)
    state[2] = clip(state[2], -params.MAX_VEL_1, params.MAX_VEL_1)
    state[3] = clip(state[3], -params.MAX_VEL_2, params.MAX_VEL_2)
    terminated = math.cos(state[0]) + math.cos(state[0] + state[1]) < -1
    reward = 0.0 if terminated else -1.0
    return reward, terminated


def observe_acrobot(state: np.ndarray, observation: np.ndarray, params: Params) -> None:
    for i in range(2):
        observation[2 * i] = math.cos(state[i])
        observation[2 * i + 1] = math.sin(state[i])
        observation[4 + i] = state[2 + i]


def reset_car(state: np.ndarray, params: Params, rng: Generator) -> None:
    """``state`` is (position, velocity), in both the discrete and the continuous mountain car."""
    state[0] = sample_uniform(rng, params.low, params.high)


def move_car(state: np.ndarray, force: float, gravity: float, params: Params) -> bool:
    """Advance a mountain car by one step, and return whether it has reached the goal."""
    velocity = clip(state[1] + (force - gravity * math.cos(3 * state[0])), -params.max_speed, params.max_speed)
    state[0] = clip(state[0] + velocity, params.min_position, params.max_position)
    state[1] = 0.0 if state[0] == params.min_position and velocity < 0 else velocity
    return state[0] >= params.goal_position and state[1] >= params.goal_velocity


def step_car(state: np.ndarray, action: int, params: Params, rng: Generator) -> tuple[float, bool]:
    terminated = move_car(state, (action - 1) * params.force, params.gravity, params)
    return -1.0, terminated


def step_continuous_car(state: np.ndarray, action: np.ndarray, params: Params, rng: Generator) -> tuple[float, bool]:
    throttle = np.float64(action[0])
    force = params.power * clip(throttle, params.min_action, params.max_action)
    terminated = move_car(state, force, 0.0025, params)
    reward = 100.0 * terminated - 0.1 * throttle * throttle
    return reward, terminated
