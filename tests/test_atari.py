"""The native Atari VecEnv, compared with SB3's wrappers on the same actions."""

import sys
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN
from stable_baselines3.common import env_util
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage, VecVideoRecorder

from sb3_twotimescale.atari import is_atari, make_atari_env

pytest.importorskip("ale_py")

BREAKOUT = "BreakoutNoFrameskip-v4"
PONG = "PongNoFrameskip-v4"
INVADERS = "SpaceInvadersNoFrameskip-v4"
NOOP, FIRE, RIGHT = range(3)


def make_stock_env(env_id, max_frames=108_000, **kwargs):
    env = env_util.make_atari_env(
        env_id, seed=0, wrapper_kwargs={"noop_max": 0, **kwargs}, env_kwargs={"max_num_frames_per_episode": max_frames}
    )
    return VecTransposeImage(VecFrameStack(env, 4))


def step_single_env(env, action):
    obs, rewards, dones, infos = env.step(np.array([action]))
    return obs[0], rewards[0], dones[0], infos[0]


def run_random_steps(env, n_steps):
    """Reset, take fixed random actions, and return the first observations and each step's results."""
    actions = np.random.default_rng(0).integers(env.action_space.n, size=(n_steps, env.num_envs))
    return env.reset(), [env.step(action) for action in actions]


def collect_frames(env, n_steps=30):
    _, steps = run_random_steps(env, n_steps)
    return np.array([obs for obs, *_ in steps])


def iter_paired_steps(env, stock):
    """Yield the step results of both envs for one game. The steps inside SB3's resets are sent to `env` explicitly."""
    rng = np.random.default_rng(0)
    env.reset()
    stock.reset()
    reset_actions = [FIRE, RIGHT]
    while True:
        for action in reset_actions:
            step_single_env(env, action)
        action = rng.integers(env.action_space.n)
        actual = step_single_env(env, action)
        expected = step_single_env(stock, action)
        yield actual, expected
        _, _, done, info = expected
        if "episode" in info:
            return
        reset_actions = []
        if done:
            env._episode_steps[0] = 1  # so that SB3's NOOP is not replaced by FIRE
            reset_actions = [NOOP, FIRE, RIGHT]


@pytest.mark.parametrize(
    "env_id, kwargs, n_episodes",
    [
        (BREAKOUT, {}, 5),
        (BREAKOUT, {"terminal_on_life_loss": False}, 1),
        (INVADERS, {}, 3),
        (INVADERS, {"clip_reward": False}, 3),
    ],
)
def test_complete_game_matches_sb3(env_id, kwargs, n_episodes):
    env = make_atari_env(env_id, seed=0, noop_max=0, **kwargs)
    stock = make_stock_env(env_id, **kwargs)
    assert env.observation_space == stock.observation_space
    assert env.action_space == stock.action_space
    episode_count = 0
    for (obs, reward, done, info), (stock_obs, stock_reward, stock_done, stock_info) in iter_paired_steps(env, stock):
        assert (reward, done, reward.dtype) == (stock_reward, stock_done, stock_reward.dtype)
        for key in ("lives", "TimeLimit.truncated"):
            assert info[key] == stock_info[key]
        assert ("episode" in info) == ("episode" in stock_info)
        assert ("terminal_observation" in info) == done
        if done:
            episode_count += 1
            assert obs[-1].any() and not obs[:-1].any() and not stock_obs[:-1].any()
            obs = info["terminal_observation"]
            stock_obs = stock_info["terminal_observation"]
        if "episode" in info:
            # The native env does not render the last frame of a game.
            obs = obs[:-1]
            stock_obs = stock_obs[:-1]
        is_nonzero_frame = stock_obs.any(axis=(1, 2))
        np.testing.assert_array_equal(obs[is_nonzero_frame], stock_obs[is_nonzero_frame])
    assert episode_count == n_episodes
    assert info["episode"]["r"] == stock_info["episode"]["r"]
    assert info["episode"]["l"] == stock_info["episode"]["l"]


def test_truncated_pong_matches_sb3_within_pixel_tolerance():
    env = make_atari_env(PONG, seed=0, noop_max=0, max_episode_frames=600)
    stock = make_stock_env(PONG, max_frames=600)
    steps = list(iter_paired_steps(env, stock))
    assert [actual[1:3] for actual, _ in steps] == [expected[1:3] for _, expected in steps]
    assert np.mean([actual[0] != expected[0] for actual, expected in steps[3:-1]]) < 0.003
    (*_, info), (*_, stock_info) = steps[-1]
    assert info["TimeLimit.truncated"] and stock_info["TimeLimit.truncated"]
    assert info["episode"]["r"] == stock_info["episode"]["r"] < 0
    assert info["episode"]["l"] == stock_info["episode"]["l"] == 600
    is_different = info["terminal_observation"] != stock_info["terminal_observation"]
    assert is_different[:-1].mean() < 0.005
    assert is_different[-1].mean() < 0.01  # the last emulator frame is not rendered


def test_pong_without_max_pooling_matches_sb3_exactly():
    env = make_atari_env(PONG, seed=0, noop_max=0, frame_skip=1)
    stock = make_stock_env(PONG, frame_skip=1)
    for actual, expected in islice(iter_paired_steps(env, stock), 100):
        np.testing.assert_array_equal(actual[0][-1], expected[0][-1])


@pytest.mark.parametrize("frame_stack", [1, 4])
def test_frame_stacks_and_monitor_rows_are_per_env(frame_stack, tmp_path):
    env = make_atari_env(BREAKOUT, 3, 0, frame_stack=frame_stack, monitor_dir=tmp_path / "logs")
    assert VecNormalize(env).n_stacked_frames == frame_stack
    previous, steps = run_random_steps(env, 300)
    games = []
    for obs, _, dones, infos in steps:  # checked after the rollout, to detect overwritten observations
        for i, info in enumerate(infos):
            np.testing.assert_array_equal(info.get("terminal_observation", obs[i])[:-1], previous[i, 1:])
            assert obs[i, -1].any() and not (dones[i] and obs[i, :-1].any())
            if "episode" in info:
                games.append(info["episode"])
        previous = obs
    env.close()
    assert len(games) >= 3
    assert load_results(tmp_path / "logs")[["r", "l"]].values.tolist() == [[game["r"], game["l"]] for game in games]


@pytest.mark.parametrize("terminal_on_life_loss, lives", [(True, [4, 3, 2, 1, 0]), (False, [])])
def test_each_episode_starts_with_fire(terminal_on_life_loss, lives):
    env = make_atari_env(BREAKOUT, seed=0, noop_max=0, terminal_on_life_loss=terminal_on_life_loss)
    env.reset()
    actions = np.array([NOOP])
    steps = [env.step(actions) for _ in range(140)]
    assert [infos[0]["lives"] for _, _, dones, infos in steps if dones[0]] == lives
    assert steps[-1][3][0]["lives"] == (5 if lives else 4)
    assert actions[0] == NOOP


def test_seed_determines_frames():
    env = make_atari_env("ALE/Breakout-v5", 2, seed=2**32)
    first = collect_frames(env)
    assert not np.array_equal(first, collect_frames(env))
    env.seed(2**32)
    np.testing.assert_array_equal(first, collect_frames(env))
    env.seed(0)
    assert not np.array_equal(first, collect_frames(env))


@pytest.mark.parametrize(
    "env_id, kwargs, is_sticky",
    [(BREAKOUT, {}, False), ("ALE/Breakout-v5", {}, True), (BREAKOUT, {"action_repeat_probability": 0.25}, True)],
)
def test_action_repeat_probability_defaults_to_env_id(env_id, kwargs, is_sticky):
    env = make_atari_env(env_id, 2, seed=0, noop_max=0, **kwargs)
    env.reset()
    frames = np.array([env.step(np.full(2, 2 + n % 2))[0] for n in range(20)])
    assert np.array_equal(frames[:, 0], frames[:, 1]) != is_sticky


class NoopPolicy:
    def predict(self, observations, **kwargs):
        return np.zeros(len(observations), dtype=int), None


@pytest.mark.filterwarnings("error::UserWarning")
def test_evaluate_policy_counts_complete_games(tmp_path):
    env = make_atari_env(BREAKOUT, seed=0, monitor_dir=tmp_path)
    scores, lengths = evaluate_policy(NoopPolicy(), env, n_eval_episodes=2, return_episode_rewards=True)
    env.close()
    logged = load_results(tmp_path)
    assert (scores, lengths) == (logged.r.tolist(), logged.l.tolist())
    assert len(lengths) == 2
    assert min(lengths) > 480  # five lives of about 100 frames


@pytest.mark.parametrize(
    "algorithm, kwargs", [(A2C, {}), (DQN, {"buffer_size": 100, "learning_starts": 40, "batch_size": 4})]
)
def test_stock_algorithms_train_and_evaluate(algorithm, kwargs):
    env = make_atari_env(PONG, 2, screen_size=36, max_episode_frames=80)
    eval_env = make_atari_env(PONG, 1, screen_size=36, max_episode_frames=80)
    callback = EvalCallback(eval_env, eval_freq=25, n_eval_episodes=1, verbose=0)
    model = algorithm("CnnPolicy", env, seed=0, **kwargs).learn(50, callback)
    assert model.get_env() is env
    assert model._n_updates > 0
    assert len(model.ep_info_buffer) == 2
    assert callback.last_mean_reward == 0


def test_rendered_images_match_observations():
    cv2 = pytest.importorskip("cv2")
    env = make_atari_env("ALE/Breakout-v5", 2, render_mode="rgb_array", max_episode_frames=200)
    env.reset()
    for actions in np.random.default_rng(0).integers(4, size=(120, 2)):
        obs, *_ = env.step(actions)
        for stack, image in zip(obs, env.get_images(), strict=True):
            grey = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
            np.testing.assert_allclose(grey, stack[-1].astype(int), atol=2)
    assert env.render().shape == (420, 160, 3)


def test_video_recording(tmp_path):
    moviepy = pytest.importorskip("moviepy")
    env = VecVideoRecorder(make_atari_env(PONG, render_mode="rgb_array"), str(tmp_path), lambda n: n == 0, 14)
    run_random_steps(env, 14)
    env.close()
    with moviepy.VideoFileClip(env.video_path) as clip:
        assert (clip.size, clip.fps, round(clip.duration)) == ([160, 210], 15, 1)


def test_human_render_mode_shows_screen():
    pygame = pytest.importorskip("pygame")
    env = make_atari_env(PONG, render_mode="human")
    run_random_steps(env, 2)
    window_pixels = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    np.testing.assert_array_equal(window_pixels[::4, ::4], env.get_images()[0])
    env.close()


def test_out_of_order_calls_and_invalid_actions_raise():
    env = make_atari_env(BREAKOUT, seed=0)
    with pytest.raises(RuntimeError, match="`reset` first"):
        step_single_env(env, NOOP)
    expected = collect_frames(env)
    for actions in ([4], [-1], [0.5], [0, 0]):
        with pytest.raises(ValueError, match="from 0 to 3"):
            env.step(np.array(actions))
    with pytest.raises(RuntimeError, match="step_async"):
        env.step_wait()
    env.step_async(np.array([NOOP]))
    env.seed(0)
    np.testing.assert_array_equal(collect_frames(env), expected)  # `reset` discards the pending step
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_reset_recovers_from_keyboard_interrupt(monkeypatch):
    def raise_keyboard_interrupt():
        raise KeyboardInterrupt

    env = make_atari_env(BREAKOUT, 2, seed=0)
    expected = collect_frames(env)
    monkeypatch.setattr(env._native_env, "recv", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        env.step(np.zeros(2))
    with pytest.raises(RuntimeError, match="interrupted"):
        env.step(np.zeros(2))
    env.seed(0)
    np.testing.assert_array_equal(collect_frames(env), expected)


def test_is_atari():
    assert all(map(is_atari, [PONG, "ALE/Pong-v5", "ale_py:ALE/Pong-v5", "Pong-v4"]))
    assert not any(map(is_atari, ["CartPole-v1", "ALE/Nothing-v5"]))


@pytest.mark.parametrize(
    "env_id, kwargs, message",
    [
        ("CartPole-v1", {}, "not an Atari game"),
        ("PongNoFrameSkip-v4", {}, f"Did you mean `{PONG}`"),
        ("Pong-v4", {}, f"Use `{PONG}`"),
        ("HardPong-v0", {}, "`difficulty`"),
        (PONG, {"n_envs": 0}, "n_envs"),
        (PONG, {"seed": -1}, "seed"),
        (PONG, {"frame_stack": 0}, "frame_stack"),
        (PONG, {"render_mode": "ansi"}, "render_mode"),
        (PONG, {"action_repeat_probability": 2}, "action_repeat_probability"),
    ],
)
def test_invalid_argument_error_names_argument(env_id, kwargs, message, monkeypatch):
    spec = gym.envs.registration.EnvSpec("HardPong-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong", "difficulty": 1})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(ValueError, match=message):
        make_atari_env(env_id, **kwargs)


def test_missing_ale_py_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert is_atari(PONG) and not is_atari("CartPole-v1")
    with pytest.raises(ImportError, match=r"\.\[atari\]"):
        make_atari_env(PONG)
