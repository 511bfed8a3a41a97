"""A trace that differs from its torch code is detected on real data, and code can't harm the data that it is given."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac.policies import SACPolicy

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleSAC, make_compiled_env
from sb3_twotimescale.engines import updater
from sb3_twotimescale.engines.fused import rules
from sb3_twotimescale.engines.verification import VerificationSchedule, find_mismatch
from tests.support import SMALL, At, assert_same, both_engines, more, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:Updates run on the slower")
CLASSES = [TwoTimescaleDQN, TwoTimescaleA2C, TwoTimescalePPO, TwoTimescaleSAC]


@pytest.fixture
def wrong_sine(monkeypatch):
    """Stands for any defect of the tracer: sin(x) is computed as x, which is right on the zeros of a trace."""
    monkeypatch.setitem(rules.RULES, "sin", lambda x: x * 1)


def add_sine_weight(cls):
    class WithSineWeight(cls):
        frequency = 50.0

        def compute_loss(self, batch):
            return super().compute_loss(batch) * (2 + th.sin(self.frequency * batch.observations).mean())

    return WithSineWeight


@pytest.mark.parametrize("cls", CLASSES)
def test_wrong_trace_is_never_applied(cls, wrong_sine):
    model = small(add_sine_weight(cls), scale_observations=False)
    assert model.engine_name == "fused"
    with pytest.warns(UserWarning, match="differs by .* between its trace and torch"):
        model.learn(40)
    assert "between its trace and torch" in model.explain()
    if cls is TwoTimescaleDQN:  # the other classes' engines draw different noise
        assert_same(model, small(add_sine_weight(cls), scale_observations=False, engine="torch").learn(40))


def test_wrong_trace_is_an_error_if_the_fused_engine_is_required(wrong_sine):
    with pytest.raises(ValueError, match="between its trace and torch"):
        small(add_sine_weight(TwoTimescaleDQN), engine="fused").learn(40)


@pytest.mark.parametrize("cls", CLASSES[:3])
@pytest.mark.parametrize("uses_callback", [False, True])
def test_trace_is_verified_after_a_setting_changes(cls, uses_callback, wrong_sine):
    model = small(add_sine_weight(cls))
    model.frequency = 0.0
    assert model.learn(120).engine_name == "fused"
    if uses_callback:
        more(model, 20, At(123, lambda model: setattr(model, "frequency", 50.0)))
    else:
        model.frequency = 50.0
        more(model, 20)
    assert model.engine_name == "torch"


@pytest.mark.parametrize(
    ("cls", "step_count", "expected"),
    [
        (TwoTimescaleDQN, 1_200, [0, 1, 16, 256]),
        (TwoTimescaleA2C, 1_400, [0, 1, 16, 256]),
        (TwoTimescalePPO, 400, [0, 4, 64]),
    ],
)
def test_compiled_loop_verifies_at_growing_intervals(cls, step_count, expected, monkeypatch):
    model, update_counts = small(cls, make_compiled_env("CartPole-v1")), []
    monkeypatch.setattr(updater, "find_update_mismatch", lambda *_: update_counts.append(model._run.n_gradient_steps))
    model.learn(step_count)
    assert update_counts == expected


def test_continuously_changing_setting_is_verified_at_growing_intervals():
    schedule, verified = VerificationSchedule(), []
    for schedule.update_count in range(1000):
        if schedule.count_updates_until_due({"weight": schedule.update_count}) == 0:
            schedule.record_verification()
            verified.append(schedule.update_count)
    assert verified == [0, 1, 2, 3, 16, 256]


@pytest.mark.parametrize("cls", SMALL)
def test_verification_changes_nothing(cls, monkeypatch):
    expected = small(cls).learn(100)
    monkeypatch.setattr(updater, "find_update_mismatch", lambda *_: None)
    model = small(cls).learn(100)
    assert expected.engine_name == "fused"
    assert all(map(th.equal, model.policy.state_dict().values(), expected.policy.state_dict().values()))


def test_rounding_that_an_operator_amplifies_is_no_mismatch():
    def compute_expected():
        return [{"log": th.log(1 - th.tanh(th.tensor([12.0])) ** 2 + 1e-6).numpy()}]

    assert find_mismatch([{"log": np.log([1.12e-6])}], compute_expected, []) is None
    assert "log differs by" in find_mismatch([{"log": np.array([100.0])}], compute_expected, [])


class SineExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)

    def forward(self, observations):
        return th.sin(50 * observations)


def test_wrong_trace_of_a_policy_is_never_used_to_predict(wrong_sine):
    model = small(TwoTimescaleSAC, policy_kwargs={"features_extractor_class": SineExtractor})
    observations = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    actual, expected = (each.predict(observations, deterministic=True)[0] for each in (model, model.policy))
    np.testing.assert_array_equal(actual, expected)


def test_loss_that_samples_a_space_runs_on_torch():
    class SampledPenalty(TwoTimescaleDQN):
        def compute_loss(self, batch):
            return (
                super().compute_loss(batch) + self.q_net(batch.observations)[:, int(self.action_space.sample())].mean()
            )

    model = small(SampledPenalty).learn(60)
    assert "samples from a space" in model.explain()
    assert_same(model, small(SampledPenalty, engine="torch").learn(60))


def test_code_that_only_builds_the_policy_is_not_inspected():
    class Options:
        bias = 0.0

    class OwnCriticPolicy(SACPolicy):
        def make_critic(self, features_extractor=None):
            self.options = Options()
            return super().make_critic(features_extractor)

    assert small(TwoTimescaleSAC, policy=OwnCriticPolicy).learn(40).engine_name == "fused"


class OutOfPlaceExtractor(SineExtractor):
    def forward(self, observations):
        return observations * 4


class InPlaceExtractor(SineExtractor):
    def forward(self, observations):
        observations *= 4
        return observations


@both_engines
@pytest.mark.parametrize("cls", CLASSES)
def test_in_place_extractor_equals_the_out_of_place_one(cls, engine):
    options = {} if cls is TwoTimescaleDQN else {"share_features_extractor": False}
    model, expected = (
        small(cls, engine=engine, policy_kwargs={"features_extractor_class": extractor, **options}).learn(60)
        for extractor in (InPlaceExtractor, OutOfPlaceExtractor)
    )
    assert_same(model, expected)
    observation = np.ones(4, np.float32)
    model.predict(observation)
    assert (observation == 1).all()


@both_engines
@pytest.mark.parametrize("cls", CLASSES)
def test_in_place_loss_equals_the_out_of_place_one(cls, engine):
    class InPlace(cls):
        def compute_loss(self, batch):
            batch.observations.mul_(4)
            return super().compute_loss(batch)

    class OutOfPlace(cls):
        def compute_loss(self, batch):
            return super().compute_loss(batch._replace(observations=batch.observations * 4))

    model, expected = (small(each, engine=engine).learn(60) for each in (InPlace, OutOfPlace))
    np.testing.assert_array_equal(weights(model), weights(expected))
    if isinstance(getattr(model, "rollout_buffer", None), RolloutBuffer):
        np.testing.assert_array_equal(model.rollout_buffer.observations, expected.rollout_buffer.observations)
