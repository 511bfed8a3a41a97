"""What SAC and TD3 send to the envs and keep in the buffer, and how their noise survives a checkpoint."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleSAC, TwoTimescaleTD, TwoTimescaleTD3, make_compiled_env
from tests.common.test_checkpoints import assert_resumes
from tests.core.test_compiled_loop import step_by_step
from tests.support import At, OneState, Sampled, assert_same, both_engines, more, sac_and_td3, small, weights

FROZEN = {"gradient_steps": 0, "exploration_steps": 0, "learning_starts": 0, "buffer_size": 5000}


@sac_and_td3
@both_engines
@pytest.mark.parametrize(
    "space", [spaces.Box(np.float32([-1, 10]), np.float32([3, 11])), spaces.Box(0, 5, (1,), np.float64)]
)
def test_envs_get_actions_within_their_bounds_and_the_buffer_the_same_within_one(kind, engine, space):
    model = small(kind, env := Sampled(action_space=space), engine=engine).learn(200)
    stored = model.replay_buffer.actions[:200, 0]
    np.testing.assert_allclose(space.low + (stored + 1) / 2 * (space.high - space.low), env.actions, atol=1e-5)
    assert stored.min() < -0.5 < 0.5 < stored.max()


@sac_and_td3
def test_random_actions_are_uniform_are_held_and_fade(kind):
    settings = FROZEN | {"exploration_noise": 0, "exploration_steps": 2000, "exploration_hold": 10, "n_steps": 3}
    buffer = small(kind, "MountainCarContinuous-v0", **settings).learn(3000).replay_buffer
    actions = buffer.actions[:3000, 0, 0]
    cut = buffer.timeouts[:3000, 0] == 1
    assert [cut[start : start + 1000].mean() for start in (0, 1000, 2020)] == pytest.approx([0.72, 0.24, 0], abs=0.1)
    assert (actions[1:] == actions[:-1])[cut[:-1]].mean() > 0.5
    assert actions[1:][cut[:-1]].std() == pytest.approx(3**-0.5, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "deviation"),
    [({}, 0.1), ({"action_noise": NormalActionNoise(np.zeros(2), 0.03)}, 0.03), ({"preset": "sb3"}, 0)],
)
def test_td3_has_noise_unless_it_is_given_other_noise(settings, deviation):
    env = OneState([0, 1], action_space=spaces.Box(-1, 1, (2,)))
    actions = small(TwoTimescaleTD3, env, **FROZEN, **settings).learn(2000).replay_buffer.actions[:2000, 0]
    assert actions.std(0) == pytest.approx([deviation] * 2, rel=0.06, abs=1e-4)


class Ramp(ActionNoise):
    def __init__(self):
        self.level = 0.0

    def reset(self):
        self.level = 0.0

    def __call__(self):
        self.level += 0.01
        return np.array([self.level])


@pytest.mark.parametrize("n_envs", [1, 3])
def test_noise_starts_anew_with_each_episode_and_not_with_each_learn(n_envs):
    lengths = iter(range(5, 99))
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(OneState([0, 1], 0, spaces.Box(-1, 1)), next(lengths)), n_envs)
    model = small(TwoTimescaleTD3, env, action_noise=Ramp(), **FROZEN)
    actions = more(model.learn(8 * n_envs), 8 * n_envs).replay_buffer.actions[:16, :, 0]
    np.testing.assert_allclose(actions - actions[0], np.arange(16)[:, None] % np.arange(5, 5 + n_envs) / 100, atol=1e-6)


def pendulums():
    return make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 25})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (TwoTimescaleTD3, {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)), "policy_delay": 3}),
        (TwoTimescaleSAC, {"use_sde": True, "use_sde_at_warmup": True, "sde_sample_freq": 3}),
        (TwoTimescaleSAC, {"prioritized_replay": True, "ent_coef": 0.1}),
    ],
)
def test_noise_resumes_bit_for_bit(kind, settings, tmp_path):
    assert_resumes(kind, pendulums, tmp_path / "run", **settings)


@pytest.mark.parametrize("noise", [Ramp, lambda: OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))])
def test_a_job_resumes_with_its_noise_and_without_unpickling(noise, tmp_path):
    def job(folder, stop):
        model = small(TwoTimescaleTD3, pendulums(), action_noise=noise())
        return model.learn(160, [ResumableCheckpoint(tmp_path / folder, 34), At(stop, lambda _: False)])

    job("broken", 90)
    assert_same(job("broken", None), job("whole", None))


def test_noise_follows_another_number_of_envs_and_one_of_the_wrong_shape_is_named(tmp_path):
    small(TwoTimescaleTD3, pendulums(), action_noise=NormalActionNoise(np.zeros(1), 1)).learn(8).save(tmp_path / "m")
    assert TwoTimescaleTD3.load(tmp_path / "m", make_vec_env("Pendulum-v1", 3)).learn(12).action_noise.n_envs == 3
    with pytest.raises(ValueError, match=r"`action_noise` gives the shape \(3,\)"):
        small(TwoTimescaleTD3, action_noise=NormalActionNoise(np.zeros(3), 1)).learn(8)


@both_engines
def test_gsde_is_a_function_of_the_state_between_two_draws_and_learns_its_size(engine):
    env = OneState([0, 1], action_space=spaces.Box(-1, 1, (2,)))
    settings = {"use_sde": True, "sde_sample_freq": 4, "train_freq": 8, "use_sde_at_warmup": True}
    model = small(TwoTimescaleSAC, env, engine=engine, exploration_steps=0, scale_observations=False, **settings)
    actions = model.learn(80).replay_buffer.actions[:80, 0, 0]
    assert list(np.flatnonzero(np.diff(actions))) == list(range(3, 79, 4))
    assert (model.actor.log_std != -3).any()


@sac_and_td3
@pytest.mark.parametrize("case", ["her", "images"])
def test_her_and_images_train_and_load(kind, case, tmp_path):
    if case == "her":
        env, options = BitFlippingEnv(4, continuous=True), {"replay_buffer_class": HerReplayBuffer}
    else:
        env, options = FakeImageEnv(screen_height=36, screen_width=36, discrete=False), {}
    model = small(kind, env, "MultiInputPolicy" if case == "her" else "CnnPolicy", **options)
    before = weights(model)
    model.learn(40).save(tmp_path / "model")
    assert (weights(model) != before).any()
    assert model.engine_name == ("fused" if case == "her" else "torch")
    assert_same(model, kind.load(tmp_path / "model", env, device="cpu"))


def test_td_evaluates_a_squashed_policy_in_either_loop():
    def evaluated():
        env = make_compiled_env("Pendulum-v1", n_envs=2, seed=0)
        return small(TwoTimescaleTD, env, actor=small(TwoTimescaleSAC, "Pendulum-v1")).learn(100)

    with step_by_step():
        reference = evaluated()
    model = evaluated()
    assert "Loop: compiled\n" in model.explain()
    assert_same(model, reference)


@sac_and_td3
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("name", "longest"), [("Pendulum-v1", 1), ("MountainCarContinuous-v0", 20)])
def test_actions_are_held_only_if_that_leaves_the_reward_alone(kind, normalize, name, longest):
    """The car's reward depends on the action alone, and the pendulum's on the state too."""
    env = make_compiled_env(name, n_envs=2, seed=0)
    settings = {"learning_starts": 1000, "buffer_size": 1000, "exploration_hold": 20}
    buffer = small(kind, VecNormalize(env) if normalize else env, **settings).learn(600).replay_buffer
    for actions in buffer.actions[10:300, :, 0].T:
        assert np.diff(np.flatnonzero(np.diff(actions))).max() == longest
