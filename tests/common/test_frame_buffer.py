"""The frame buffer against SB3's buffers, given the same transitions and the same random state."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_twotimescale.buffers.n_step import ContiguousNStepReplayBuffer
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer

ACTION_SPACE = spaces.Discrete(5)
EVENTS = [
    "step",
    "repeated frame",
    "game over",
    "time limit",
    "lost life",
    "reset",
    "reset with timeout flag",
    "modified pixel",
    "unrelated stack",
]
DONE_EVENTS = ("game over", "time limit", "lost life")


def make_stack_space(n_stack=4, channels=1, dtype=np.uint8):
    return spaces.Box(0, 255, (n_stack * channels, 3, 13), dtype)


def make_buffer_pair(size, space, n_envs=1, n_stack=4, n_steps=1, timeouts=True):
    """Return a frame buffer and the equivalent SB3 buffer."""
    arguments = (size, space, ACTION_SPACE, "cpu", n_envs, False, timeouts)
    stock = (
        ReplayBuffer(*arguments)
        if n_steps == 1
        else ContiguousNStepReplayBuffer(*arguments, n_steps=n_steps, gamma=0.9)
    )
    return FrameStackReplayBuffer(*arguments, n_stack=n_stack, n_steps=n_steps, gamma=0.9), stock


class TransitionGenerator:
    """Adds random frame stacks to buffers, with one of EVENTS for each env at each step."""

    def __init__(self, buffers, padding="zeros"):
        self.buffers = buffers
        self.padding = padding
        self.rng = np.random.default_rng(0)
        self.space = buffers[0].observation_space
        self.n_envs = buffers[0].n_envs
        self.n_stack = buffers[0].n_stack
        self.stacks = [self.make_initial_stack(self.sample_frame()) for _ in range(self.n_envs)]

    def sample_frame(self):
        channels, *size = self.space.shape
        return self.rng.integers(256, size=(channels // self.n_stack, *size)).astype(self.space.dtype)

    def make_initial_stack(self, frame):
        pad = {"zeros": lambda: np.zeros_like(frame), "repeat": lambda: frame, "noise": self.sample_frame}[self.padding]
        return [*(pad() for _ in range(self.n_stack - 1)), frame]

    def step(self, events):
        events = events[: self.n_envs]
        obs = []
        next_obs = []
        for env, event in enumerate(events):
            stack = self.make_initial_stack(self.sample_frame()) if "reset" in event else self.stacks[env]
            for buffer in self.buffers:
                if event == "reset with timeout flag" and buffer.size():
                    buffer.dones[buffer.pos - 1, env] = 1
                    buffer.timeouts[buffer.pos - 1, env] = 1
            next_stack = [*stack[1:], stack[-1] if event == "repeated frame" else self.sample_frame()]
            if event == "unrelated stack":
                next_stack = [self.sample_frame() for _ in stack]
            obs.append(np.concatenate(stack))
            next_obs.append(np.concatenate(next_stack))
            if event == "modified pixel":
                modified_stack = (obs, next_obs)[self.rng.integers(2)][-1]
                modified_stack.flat[self.rng.integers(modified_stack.size)] = 7
            is_done = event in DONE_EVENTS
            first_frame = next_stack[-1] if event == "lost life" else self.sample_frame()
            self.stacks[env] = self.make_initial_stack(first_frame) if is_done else next_stack
        dones = np.array([event in DONE_EVENTS for event in events])
        infos = [{"TimeLimit.truncated": event == "time limit"} for event in events]
        actions = self.rng.integers(5, size=self.n_envs)
        rewards = self.rng.normal(size=self.n_envs)
        for buffer in self.buffers:
            buffer.add(np.stack(obs), np.stack(next_obs), actions, rewards, dones, infos)

    def run_random_steps(self, n_steps):
        for _ in range(n_steps):
            self.step(list(self.rng.choice(EVENTS, self.n_envs)))


def assert_samples_equal(frame_buffer, stock, env=None):
    results = []
    for buffer in (frame_buffer, stock):
        np.random.seed(0)
        results.append((buffer.sample(64, env), np.random.random()))
    (actual, next_random_number), (expected, stock_next_random_number) = results
    assert next_random_number == stock_next_random_number
    for name in expected._fields:
        tolerance = 1e-5 if frame_buffer.n_steps > 1 and name in ("rewards", "discounts") else 0
        th.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=tolerance, atol=tolerance)
    for name in ("actions", "rewards", "dones", "timeouts", "pos", "full", "buffer_size", "n_envs"):
        np.testing.assert_array_equal(getattr(frame_buffer, name), getattr(stock, name), strict=True)


def count_used_slots(buffer):
    return len(buffer.frames) + len(buffer.extra_frames) - 1 - buffer.n_free


@settings(max_examples=100)
@given(
    size=st.integers(1, 24),
    n_envs=st.integers(1, 3),
    n_stack=st.integers(1, 4),
    channels=st.sampled_from([1, 3]),
    dtype=st.sampled_from([np.uint8, np.float32]),
    n_steps=st.integers(1, 5),
    timeouts=st.booleans(),
    padding=st.sampled_from(["zeros", "repeat", "noise"]),
    event_sequence=st.lists(st.tuples(*[st.sampled_from(["step"] * 5 + EVENTS)] * 3), min_size=8, max_size=40),
)
def test_samples_match_sb3(size, n_envs, n_stack, channels, dtype, n_steps, timeouts, padding, event_sequence):
    frame_buffer, stock = make_buffer_pair(
        size, make_stack_space(n_stack, channels, dtype), n_envs, n_stack, n_steps, timeouts
    )
    generator = TransitionGenerator([frame_buffer, stock], padding)
    for events in event_sequence:
        generator.step(events)
        assert_samples_equal(frame_buffer, stock)
    assert count_used_slots(frame_buffer) == np.count_nonzero(np.unique(frame_buffer.slots))  # no slot has leaked


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("norm_obs, norm_reward", [(True, False), (False, True)])
def test_samples_match_sb3_with_vec_normalize(n_steps, norm_obs, norm_reward):
    base_env = gym.Env()
    base_env.observation_space = make_stack_space()
    base_env.action_space = ACTION_SPACE
    env = VecNormalize(DummyVecEnv([lambda: base_env]), norm_obs=norm_obs, norm_reward=norm_reward, clip_reward=2)
    env.ret_rms.var = np.float64(0.2)
    buffers = make_buffer_pair(30, env.observation_space, n_steps=n_steps)
    TransitionGenerator(buffers).run_random_steps(40)
    assert_samples_equal(*buffers, env)


def test_samples_match_sb3_after_reset():
    buffers = make_buffer_pair(20, make_stack_space(), n_envs=2, n_steps=3)
    generator = TransitionGenerator(buffers)
    generator.run_random_steps(14)
    for buffer in buffers:
        buffer.reset()
    generator.run_random_steps(6)
    assert_samples_equal(*buffers)


@pytest.mark.parametrize("padding", ["zeros", "repeat"])
@pytest.mark.parametrize("event, extra_frame_count", [("step", 0), ("lost life", 0), ("game over", 20)])
def test_one_slot_per_transition_and_per_new_game(padding, event, extra_frame_count):
    buffer, _ = make_buffer_pair(200, make_stack_space())
    generator = TransitionGenerator([buffer], padding)
    for step in range(1, 606):
        generator.step([event if step % 10 == 0 else "step"])
    assert count_used_slots(buffer) == 200 + 4 + extra_frame_count


def test_million_atari_transitions_fit_in_7_5_gb():
    """Extrapolated from 10,000 transitions, with a lost life every 25 steps, the worst case in Breakout."""
    buffer = FrameStackReplayBuffer(10_000, spaces.Box(0, 255, (4, 84, 84), np.uint8), ACTION_SPACE, "cpu", n_stack=4)
    generator = TransitionGenerator([buffer])
    for step in range(11_000):
        generator.step(["game over" if step % 125 == 0 else "lost life" if step % 25 == 0 else "step"])
    assert 100 * sum(value.nbytes for value in vars(buffer).values() if isinstance(value, np.ndarray)) < 7.5e9


def copy_numeric_attributes(buffer):
    """Copy only the arrays and numbers of `buffer` into a new buffer."""
    copy, _ = make_buffer_pair(20, make_stack_space(), n_envs=2, n_steps=3)
    attributes = {name: value for name, value in vars(buffer).items() if isinstance(value, np.ndarray | int | float)}
    vars(copy).update(pickle.loads(pickle.dumps(attributes)))
    return copy


@pytest.mark.parametrize("restore", [copy_numeric_attributes, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_restored_buffer_matches_sb3(restore):
    frame_buffer, stock = make_buffer_pair(20, make_stack_space(), n_envs=2, n_steps=3)
    generator = TransitionGenerator([frame_buffer, stock], "noise")
    generator.run_random_steps(15)
    assert len(frame_buffer.extra_frames) > 0
    restored = restore(frame_buffer)
    generator.buffers[0] = restored
    generator.run_random_steps(5)
    assert_samples_equal(restored, stock)


def test_sample_is_not_modified_by_later_calls():
    buffer, _ = make_buffer_pair(4, make_stack_space())
    generator = TransitionGenerator([buffer])
    generator.run_random_steps(4)
    sample = buffer.sample(8)
    expected = [tensor.clone() for tensor in sample[:5]]
    generator.run_random_steps(8)
    buffer.sample(8)
    th.testing.assert_close(list(sample[:5]), expected, rtol=0, atol=0)


def test_stock_dqn_with_vec_frame_stack():
    def fill_buffer(**kwargs):
        env = DummyVecEnv([lambda: FakeImageEnv(screen_height=36, screen_width=36, n_channels=3)] * 2)
        for index, image_env in enumerate(env.envs):
            image_env.observation_space.seed(index)
        return DQN("CnnPolicy", VecFrameStack(env, 4), buffer_size=50, seed=0, **kwargs).learn(70).replay_buffer

    frame_buffer = fill_buffer(replay_buffer_class=FrameStackReplayBuffer, replay_buffer_kwargs={"n_stack": 4})
    assert_samples_equal(frame_buffer, fill_buffer())
    assert count_used_slots(frame_buffer) < 70


@pytest.mark.parametrize(
    "space, kwargs, message",
    [
        (spaces.Box(0, 255, (210, 160, 4), np.uint8), {}, "channel-first"),
        (spaces.Dict(image=make_stack_space()), {}, "Box"),
        (make_stack_space(), {"n_stack": 0}, "n_stack"),
        (make_stack_space(), {"n_steps": 0}, "n_steps"),
        (make_stack_space(), {"gamma": 1.5}, "gamma"),
    ],
)
def test_invalid_argument_error_names_argument(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        FrameStackReplayBuffer(10, space, ACTION_SPACE, **{"n_stack": 4} | kwargs)


def test_add_rejects_wrong_observation_shape():
    buffer, _ = make_buffer_pair(10, make_stack_space())
    channel_last = np.zeros((1, 3, 13, 4), np.uint8)
    with pytest.raises(ValueError, match=r"shape \(1, 4, 3, 13\)"):
        buffer.add(channel_last, channel_last, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
