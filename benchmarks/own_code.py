"""What a user's callback, subclass and loss, and the running statistics cost."""

import re
from pathlib import Path

from rows import HEADLINE
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from timing import learning, print_header, print_row, rates

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO


class Reader(BaseCallback):
    last_reward = 0.0

    def _on_step(self) -> bool:
        self.last_reward = self.locals["rewards"][0]
        return True


class ModelReader(BaseCallback):
    """This one could change the model, for all that its code shows."""

    updates = 0

    def _on_step(self) -> bool:
        self.updates = self.model._n_updates
        return True


class Overriding(TwoTimescaleDQN):
    def _on_step(self) -> None:
        super()._on_step()


def munchausen() -> type:
    """The class from the manual."""
    page = Path(__file__).parents[1].joinpath("docs", "own_algorithm.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {"__name__": "manual"})
    return names["MunchausenDQN"]


def own_code(seconds: float) -> None:
    def compare(title: str, plain, changed, warm_up: int = 2048) -> None:
        rate = rates({"plain": plain, "changed": changed}, warm_up, seconds / 3, rounds=9)
        print_row(
            title, f"{rate['plain']:,.0f}", f"{rate['changed']:,.0f}", f"{1 - rate['changed'] / rate['plain']:.0%}"
        )

    print_header("Env steps a second", "without", "with", "rate lost")
    for row in HEADLINE:
        compare(
            f"A callback that reads the step: {row.name}", learning(row.ours()), learning(row.ours(), callback=Reader())
        )
    for row in (HEADLINE[i] for i in (0, 1, 3, 6)):
        compare(
            f"One that reads the model: {row.name}", learning(row.ours()), learning(row.ours(), callback=ModelReader())
        )
    row = HEADLINE[1]
    compare(
        f"A subclass with its own `_on_step`: {row.name}", learning(row.ours()), learning(row.ours(base=Overriding))
    )
    models = [kind("MlpPolicy", "CartPole-v1", n_steps=1, seed=0) for kind in (TwoTimescaleDQN, munchausen())]
    compare("Munchausen DQN in the place of DQN, our defaults, CartPole", *map(learning, models))
    for kind, n_envs in ((TwoTimescaleDQN, 1), (TwoTimescaleA2C, 8), (TwoTimescalePPO, 8)):
        off = {"scale_observations": False} | ({"layer_norm": True} if kind is TwoTimescaleDQN else {})
        models = [kind("MlpPolicy", make_vec_env("CartPole-v1", n_envs), seed=0, **each) for each in (off, {})]
        compare(f"Running statistics: {kind.__name__}, our defaults, CartPole, n_envs={n_envs}", *map(learning, models))
