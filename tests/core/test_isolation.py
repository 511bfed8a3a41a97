"""Which callbacks are known to be unable to reach the model, and that nothing else differs for them."""

from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleSAC
from sb3_twotimescale.core.isolation import is_isolated
from tests.common.test_environments import Rows
from tests.core.test_compiled_loop import step_by_step, without_times
from tests.support import At, assert_same, more, small, task

LAYER, NUMBERS = nn.Linear(1, 1), [1.0]


def helper(callback):
    return callback.model


def sets_a_global(_):
    global NUMBERS
    NUMBERS = [2.0]


def with_step(step, **attributes):
    callback = type("Own", (BaseCallback,), {"_on_step": step, "other": lambda self: self.model.policy})()
    vars(callback).update(attributes)
    return callback


class Tally(BaseCallback):
    """Reads, keeps, logs and changes the step's data, and stops training once."""

    def _on_training_start(self):
        self.gamma, self.seen = self.model.gamma, getattr(self, "seen", defaultdict(list))

    def _on_step(self):
        for info in self.locals.get("infos", []):
            self.seen["lengths"] += [info["episode"]["l"]] if "episode" in info else []
        self.seen["steps"].append((self.n_calls, self.model.num_timesteps, np.sum(self.locals["new_obs"])))
        self.logger.record("own/rewards", self.total(self.locals["rewards"]))
        self.locals["rewards"][0] *= self.gamma
        return self.num_timesteps not in (123, 240)

    def total(self, rewards):
        return float(sum(reward for reward in rewards))


@pytest.mark.parametrize(
    "callback",
    [
        Tally(),
        ConvertCallback(lambda *_: True),
        ConvertCallback(lambda names, _: NUMBERS.append(names["rewards"][0]) or True),
    ],
)
def test_what_only_handles_plain_data_is_isolated(callback):
    assert is_isolated(callback)


@pytest.mark.parametrize(
    "callback",
    [
        with_step(lambda self: self.model.policy),
        with_step(lambda self: self.model._n_updates),
        with_step(lambda self: self.training_env),
        with_step(lambda self: self.logger.name_to_value),
        with_step(lambda self: self.locals["self"]),
        with_step(lambda self: self.locals.get("values")),
        with_step(lambda self: self.locals[self.key], key="rewards"),
        with_step(lambda self: [*self.locals.values()]),
        with_step(lambda self: self.other()),
        with_step(lambda self: helper(self)),
        with_step(lambda self: vars(self)),
        with_step(lambda self: self.__dict__),
        with_step(lambda self: self.held, held={"deep": [(LAYER,)]}),
        with_step(lambda self: self.held(), held=LAYER.zero_grad),
        with_step(lambda self: LAYER),
        with_step(lambda self: nn),
        with_step(sets_a_global),
        with_step(lambda self, layer=LAYER: layer),
        with_step((lambda layer: lambda self: [layer for _ in NUMBERS])(LAYER)),
        type("Own", (Tally,), {"_on_rollout_end": helper})(),
        type("Own", (Tally,), {"on_step": lambda self: True})(),
        type("Own", (EvalCallback,), {"_on_step": lambda self: True})(make_vec_env("CartPole-v1")),
        ConvertCallback(lambda names, _: names["self"]),
        ConvertCallback(lambda names, _: [names[key] for key in "ab"]),
        ConvertCallback(lambda *both: both[0]),
        ConvertCallback(lambda _, names: names),
    ],
)
def test_any_way_to_another_object_is_not(callback):
    assert not is_isolated(callback)


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleSAC, TwoTimescaleA2C, TwoTimescalePPO])
def test_an_isolated_callback_sees_and_does_what_it_would_step_by_step(kind):
    runs = []
    for loop in (nullcontext(), step_by_step()):
        log, tally = Rows(model := small(kind, make_vec_env(task(kind), 3))), Tally()
        with loop:
            stops = [more(model, 300, tally).num_timesteps for _ in range(3)]
        runs.append((model, [stops, tally.seen, vars(model._run), without_times(log.rows)]))
    assert stops[:2] == [123, 240]
    assert "none are needed" in runs[0][0].explain()
    assert_same(runs[0][0], runs[1][0])
    np.testing.assert_equal(runs[0][1], runs[1][1])


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C])
@pytest.mark.parametrize("isolated", [False, True])
def test_a_schedule_may_read_what_a_callback_writes(kind, isolated):
    def trained():
        rates = [0.01]
        halve = with_step(lambda self: rates.append(rates[-1] * 0.99) or True)
        return small(kind, learning_rate=lambda _: rates[-1]).learn(400, [halve, *[At(0, id)] * (not isolated)])

    with step_by_step():
        reference = trained()
    assert_same(trained(), reference)
