"""The envs of the studies in `benchmarks/studies`. Pass `--import benchmarks.problems` from the project's folder.

Besides the package's own extras they need `pip install minigrid minatar gymnasium-robotics "gymnasium[mujoco]"`.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from sb3_contrib.common.wrappers import ActionMasker


class Warehouse(gym.Env):
    """Order 0 to 500 units a day. They arrive two days later, and demand that finds no stock is lost.

    Observations are in units and rewards in dollars. In 60 days, a constant order of 150 earns about 85,000.
    """

    observation_space, action_space = spaces.Box(0, np.inf, (6,)), spaces.Discrete(11)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.units, self.day, self.last_demand = [float(self.np_random.integers(200, 600)), 0.0, 0.0], 0, 150.0
        return self._observation(), {}

    def _forecast(self):
        return 150 + 60 * math.sin(math.tau * self.day / 7)

    def _observation(self):
        return np.float32([*self.units, self._forecast(), self.last_demand, self.day % 7])

    def step(self, action):
        too_much = action > 0 and sum(self.units) + 50 * action > 1200
        ordered, on_hand = 50.0 * action * (not too_much), self.units[0] + self.units[1]
        self.last_demand = demand = max(self.np_random.normal(self._forecast(), 30), 0.0)
        left, missed = max(on_hand - demand, 0), max(demand - on_hand, 0)
        self.units, self.day = [left, self.units[2], ordered], self.day + 1
        spent = (400 + 10 * ordered if ordered else 2000 * too_much) + 2 * left + 8 * missed
        return self._observation(), float(25 * (demand - missed) - spent), False, False, {}


class Battery(gym.Env):
    """Each hour, sell, hold or buy 2 MWh at a noisy price that follows the day. The store holds 10 MWh.

    Observations are a Dict in watt-hours, euros a watt-hour and hours, and rewards are in euros.
    """

    observation_space = spaces.Dict(
        charge=spaces.Box(0, 1e7, (1,)), price=spaces.Box(-np.inf, np.inf, (1,)), hour=spaces.Discrete(24)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.charge, self.hour, self.shock = 0.0, 0, 0.0
        return self._observation(), {}

    def _price(self):
        return 1e-6 * (80 - 30 * math.cos(math.tau * (self.hour - 4) / 24) + self.shock)

    def _observation(self):
        return {"charge": np.float32([self.charge]), "price": np.float32([self._price()]), "hour": self.hour}

    def step(self, action):
        bought = min(max(2e6 * (int(action) - 1), -self.charge), 1e7 - self.charge)
        paid = bought * self._price() * (1 if bought > 0 else 0.9)
        self.charge, self.hour = self.charge + bought, (self.hour + 1) % 24
        self.shock = 0.7 * self.shock + self.np_random.normal(0, 10)
        return self._observation(), -paid, False, False, {}


class Furnace(gym.Env):
    """Hold a furnace at a set point with a heater that lags. Temperatures are in kelvin, and the costs are tiny."""

    observation_space, action_space = spaces.Box(0, 2000, (3,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(880, 920, 3)  # the chamber, the heater and the set point
        return np.float32(self.state), {}

    def step(self, action):
        chamber, heater, wanted = self.state
        heater += 0.3 * (900 + 80 * action[0] - heater)
        chamber += 0.15 * (heater - chamber) + self.np_random.normal(0, 0.5)
        self.state = np.array([chamber, heater, wanted])
        return np.float32(self.state), -1e-5 * abs(chamber - wanted), False, False, {}


def flat_minigrid():
    from minigrid.wrappers import ImgObsWrapper

    return wrappers.FlattenObservation(ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0")))


def flat_minatar():
    from minatar.gym import BaseEnv

    return wrappers.FlattenObservation(BaseEnv("breakout", use_minimal_action_set=True))


def point_maze():
    return gym.make("gymnasium_robotics:PointMaze_Open-v3")


def masked_taxi(render_mode=None):
    return ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))


def other_units(env_id, gain=1.0, offset=0.0, reward=1.0, bound=np.inf):
    """Observations become `gain * x + offset` within declared bounds of ±`bound`, and rewards are multiplied."""
    env = gym.make(env_id)
    space, gain = spaces.Box(-bound, bound, env.observation_space.shape), np.array(gain)
    env = wrappers.TransformObservation(env, lambda x: np.float32(x * gain + offset), space)
    return wrappers.TransformReward(env, lambda r: r * reward)


gym.register("Warehouse-v0", Warehouse, max_episode_steps=60)
gym.register("Battery-v0", Battery, max_episode_steps=72)
gym.register("Furnace-v0", Furnace, max_episode_steps=50)
gym.register("FlatMiniGrid-v0", flat_minigrid)
gym.register("MinAtarBreakout-v0", flat_minatar, max_episode_steps=1000)
gym.register("OpenPointMaze-v0", point_maze)
gym.register("MaskedTaxi-v0", masked_taxi)
for name, units in {
    "Huge": {"gain": 1e6, "offset": 3e6, "reward": 1e6},
    "Tiny": {"gain": 1e-6, "offset": -2e-6, "reward": 1e-6, "bound": 100},
    "Mixed": {"gain": [1e-6, 1e3, 1e6, 0.1], "offset": [0, 5000, 0, 1], "reward": 1000},
}.items():
    gym.register(f"{name}CartPole-v0", other_units, kwargs={"env_id": "CartPole-v1", **units}, disable_env_checker=True)
