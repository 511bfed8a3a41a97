import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_twotimescale.buffers.building import open_replay
from sb3_twotimescale.buffers.n_step import ContiguousNStepReplayBuffer
from sb3_twotimescale.buffers.replay import DrawnReplay
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.randomness import Stream
from tests.support import Sampled

SPACE = spaces.Box(-9, 9, (2, 3))


@pytest.mark.parametrize(("kind", "options"), [(NStepReplayBuffer, {}), (FrameStackReplayBuffer, {"n_stack": 2})])
@given(n_envs=st.integers(1, 3), n_added=st.integers(1, 25), n_steps=st.integers(1, 4), normalized=st.booleans())
def test_drawn_batches_are_sb3s_from_the_same_generator(kind, options, n_envs, n_added, n_steps, normalized):
    shared = {"n_envs": n_envs, "n_steps": n_steps, "gamma": 0.9, "device": "cpu"}
    stock = ContiguousNStepReplayBuffer(10 * n_envs, SPACE, spaces.Discrete(4), **shared)
    buffer, stream = kind(10 * n_envs, SPACE, spaces.Discrete(4), **shared, **options), Stream(0)
    replay = open_replay(buffer, None, Stream(0), Fingerprint())
    rng, normalizer = np.random.default_rng(n_added), None
    next_observations = rng.normal(size=(n_envs, 2, 3))
    for _ in range(n_added):
        has_gap = rng.random((n_envs, 1, 1)) < 0.15
        observations = next_observations + has_gap
        next_observations = rng.normal(size=(n_envs, 2, 3))
        dones = rng.random(n_envs) < 0.3
        infos = [{"TimeLimit.truncated": done and rng.random() < 0.5} for done in dones]
        step = (
            observations,
            next_observations,
            rng.integers(4, size=n_envs),
            rng.normal(size=n_envs),
            dones,
            infos,
        )
        stock.add(*step)
        replay.add(*step)
    if normalized:
        normalizer = VecNormalize(DummyVecEnv([lambda: Sampled(SPACE)]), clip_reward=1.0)
        normalizer.ret_rms.var, normalizer.obs_rms.mean = np.float64(0.3), np.ones((2, 3))
    replay = open_replay(buffer, normalizer, Stream(0), Fingerprint())
    assert isinstance(replay, DrawnReplay)
    for _ in range(2):
        batch, expected = replay.sample(50, 0.9), stream.sampling(stock.sample, 50, normalizer)
        for ours, theirs in zip(batch, expected, strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-6, strict=True)
