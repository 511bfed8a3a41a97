"""Custom algorithm classes and fixed policies as arms."""

import csv
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_twotimescale import TwoTimescaleA2C
from sb3_twotimescale.experiments import compare, register_algorithm
from sb3_twotimescale.experiments.fixed_policy import FixedPolicy
from sb3_twotimescale.experiments.tasks import check_arm
from tests.experiments.envs import make_scripted_study
from tests.experiments.utils import make_policy_run


def get_constant_action(observation, action=1):
    return action


class ConstantAlgorithm(BaseAlgorithm):
    """A direct subclass of `BaseAlgorithm` without a policy, whose `learn` calls the logger itself."""

    def __init__(self, env, seed=None, action=1):
        super().__init__(object, env, 0.0, seed=seed)
        self.action = action

    def _setup_model(self):
        pass

    def learn(self, total_timesteps):
        self.logger.dump()
        self.env.reset()
        for _ in range(total_timesteps):
            self.env.step(np.array([self.action]))

    def predict(self, observation, **_):
        return np.full(len(observation), self.action), None


def test_custom_arms_are_evaluated_on_same_episodes(tmp_path, pool):
    arms = {
        "rule": {"algo": get_constant_action, "grid": {"action": [0, 1]}},
        "object": ConstantAlgorithm(None),
        "class": {"algo": ConstantAlgorithm, "settings": {"action": 0}},
    }
    result = compare(arms=arms, envs="Scripted-v0", steps=10, seeds=1, eval_episodes=2, out=tmp_path)
    action_0_score, action_1_score, object_score, class_score = (row["iqm"] for row in result.summary)
    # An episode has 5 steps, and each reward is the action plus noise.
    assert action_1_score == pytest.approx(action_0_score + 5)
    assert object_score == pytest.approx(action_0_score + 5)
    assert class_score == pytest.approx(action_0_score)
    assert [row["steps"] for row in result.summary] == [0, 0, 0, 10]
    assert [row["seconds"] is None for row in result.summary] == [True, True, True, False]
    assert "A dotted line is the score of a fixed policy" in result.report.read_text("utf-8")


@pytest.mark.usefixtures("no_figures")
def test_subclass_matches_parent_and_policy_ignores_training_settings(tmp_path, pool):
    class CustomA2C(TwoTimescaleA2C):
        def __init__(self, *args, bonus=0.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.bonus = bonus

    settings = {"normalize": True, "learning_rate": {"scale": 1e-3, "power": 0.6, "offset": 100}}
    result = compare(
        make_scripted_study(),
        algos=[TwoTimescaleA2C, CustomA2C, get_constant_action],
        settings=settings,
        seeds=1,
        out=tmp_path,
    )
    parent, subclass, policy = (result.records[row["run"]] for row in result.runs)
    assert [row["arm"] for row in result.summary] == ["tt_a2c", "CustomA2C", "get_constant_action"]
    assert subclass.episodes["return"] == parent.episodes["return"]
    assert subclass.config["bonus"] == 0
    assert policy.config == {"action": 1}


@pytest.mark.usefixtures("no_figures")
def test_changed_code_reruns_and_same_named_functions_are_distinct(tmp_path, pool):
    def compute_scores(first_policy, second_policy, **options):
        arms = {"a": first_policy, "b": second_policy}
        result = compare(arms=arms, envs="Scripted-v0", seeds=1, out=tmp_path, **options)
        return [row["iqm"] for row in result.summary]

    low, high = compute_scores(lambda _: 0, lambda _: 1)
    assert high == pytest.approx(low + 5)
    assert compute_scores(lambda _: 0, lambda _: 1, report_only=True) == [low, high]
    swapped_policies = [partial(get_constant_action, action=action) for action in (1, 0)]
    assert compute_scores(*swapped_policies) == [high, low]


def test_model_digests_depend_on_weights():
    def compute_digests(seed):
        model = A2C("MlpPolicy", "CartPole-v1", seed=seed)
        return check_arm(make_policy_run(model, "CartPole-v1")).digests

    assert compute_digests(0) == compute_digests(0) != compute_digests(1)


def test_policy_function_gets_single_observations_and_actions_are_validated():
    def predict_actions(function, action_space, observations):
        policy = FixedPolicy(make_policy_run(function, "E-v0"), action_space)
        actions, _ = policy.predict(observations)
        return actions

    batch = {"x": np.array([[0.5], [3.0]]), "y": np.array([1, 2])}
    actions = predict_actions(lambda obs: obs["x"][0] * obs["y"], gym.spaces.Box(-2, 2, (1,)), batch)
    assert actions.tolist() == [[0.5], [2]]
    for invalid_action in (2, 0.5, None, [0, 1]):
        with pytest.raises(ValueError, match="not an action in Discrete"):
            predict_actions(partial(get_constant_action, action=invalid_action), gym.spaces.Discrete(2), batch)


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"algo": get_constant_action, "settings": {"acton": 0}}, "Did you mean `action`"),
        (lambda observation, level: 0, "`level` has no default"),
        (dict, "not a subclass of an SB3 algorithm"),
        ({"algo": type("CustomA2C", (A2C,), {}), "zoo": True}, "no config for `CustomA2C`"),
    ],
)
def test_invalid_custom_arm_raises_before_training(tmp_path, pool, arm, message):
    with pytest.raises(ValueError, match=rf"arm `x`.*{message}"):
        compare(arms={"x": arm}, envs="Scripted-v0", steps=5, out=tmp_path)
    assert not pool.trained_runs


def test_register_algorithm_rejects_builtin_name():
    with pytest.raises(ValueError, match="built-in"):
        register_algorithm("PPO", get_constant_action)


def test_cli_accepts_arm_registered_by_module_in_current_directory(tmp_path):
    (tmp_path / "custom_arms.py").write_text(
        "from sb3_twotimescale.experiments import register_algorithm\n"
        "register_algorithm('Balance', lambda x: int(x[2] + x[3] > 0))\n"
    )
    line = "compare --algos Balance --env CartPole-v1 --seeds 1 --eval-episodes 1 --import custom_arms --out out"
    script = f"""
import sys
from sb3_twotimescale.cli import main
sys.path.remove("")  # the installed command does not have the current directory in sys.path
sys.exit(main({line.split()}))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with (tmp_path / "out" / "summary.csv").open() as file:
        assert float(next(csv.DictReader(file))["iqm"]) > 100  # a random policy scores about 22
