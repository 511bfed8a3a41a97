"""Inventory control as a compiled env: a shop orders each morning, and the goods arrive two days later.

Demand has a weekly cycle, and unmet demand is lost. Run this file to train PPO and to compare it with base-stock
policies, or pass `--gym-packages examples.inventory` to use the id `Inventory-v1` in commands.
"""

import math

import gymnasium as gym
import numpy as np

from sb3_twotimescale import CompilableEnv, TwoTimescalePPO, evaluate_policy, make_compiled_env

STOCK, DUE_TOMORROW, DUE_LATER, WEEKDAY = range(4)  # indices into the state
DEFAULT_PARAMS = {
    "orders": np.arange(0.0, 55.0, 5.0),  # the order quantity of each action
    "capacity": 120.0,  # the limit on the stock plus the outstanding orders
    "mean_demand": 15.0,
    "price": 2.5,
    "unit_cost": 1.0,
    "delivery_cost": 4.0,
    "holding_cost": 0.1,
}


def reset(state, params, rng):
    state[STOCK] = rng.integers(20, 60)


def is_order_feasible(state, order, params):
    return order == 0 or state[STOCK] + state[DUE_TOMORROW] + state[DUE_LATER] + order <= params.capacity


def step(state, action, params, rng):
    order = params.orders[action] if is_order_feasible(state, params.orders[action], params) else 0.0
    state[STOCK] += state[DUE_TOMORROW]
    state[DUE_TOMORROW] = state[DUE_LATER]
    state[DUE_LATER] = order
    demand = rng.poisson(params.mean_demand * (1 + 0.4 * math.sin(math.tau * state[WEEKDAY] / 7)))
    sold = min(demand, state[STOCK])
    state[STOCK] -= sold
    state[WEEKDAY] = (state[WEEKDAY] + 1) % 7
    costs = params.unit_cost * order + params.delivery_cost * (order > 0) + params.holding_cost * state[STOCK]
    return params.price * sold - costs, False


def mask_actions(state, mask, params):
    for action in range(len(mask)):
        mask[action] = is_order_feasible(state, params.orders[action], params)


def make_inventory(changes=None):
    params = DEFAULT_PARAMS | (changes or {})
    observation_space = gym.spaces.Box(0, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(len(params["orders"]))
    return CompilableEnv(reset, step, observation_space, action_space, params=params, action_masks=mask_actions)


class BaseStockPolicy:
    """Orders the quantity that brings the stock plus the outstanding orders closest to ``level``."""

    def __init__(self, level):
        self.level = level

    def predict(self, observations, **_):
        shortfall = self.level - observations[:, :WEEKDAY].sum(axis=1, keepdims=True)
        return np.abs(DEFAULT_PARAMS["orders"] - shortfall).argmin(axis=1), None


gym.register("Inventory-v1", make_inventory, max_episode_steps=60)

if __name__ == "__main__":
    model = TwoTimescalePPO("MlpPolicy", make_compiled_env("Inventory-v1", n_envs=8), seed=0)
    model.learn(500_000)
    baselines = {f"base stock {level}": BaseStockPolicy(level) for level in (40, 50, 60)}
    for name, policy in {"PPO": model, **baselines}.items():
        eval_env = make_compiled_env("Inventory-v1", n_envs=20, seed=100)
        profit, _ = evaluate_policy(policy, eval_env, n_eval_episodes=200)
        print(f"{name}: mean profit of {profit:.0f} in 60 days")
