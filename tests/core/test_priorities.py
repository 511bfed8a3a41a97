"""Prioritised replay against its formulas."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_twotimescale import TwoTimescaleDQN, TwoTimescaleTD
from sb3_twotimescale.buffers.extended import ExtendedFrameStackReplayBuffer, ExtendedReplayBuffer
from sb3_twotimescale.engines.priorities import LEAST_ERROR
from tests.common.test_checkpoints import assert_resumes
from tests.support import SMALL, At, OneState, Sampled, assert_same, both_engines, more, small, task, weights

off_policy = pytest.mark.parametrize("kind", [kind for kind in SMALL if kind.BUFFER == "replay_buffer"])


def numbered(rows, n_envs, added, **options):
    """A buffer whose observations are the indices of their transitions."""
    buffer = ExtendedReplayBuffer(
        rows * n_envs, spaces.Box(0, 1e6, (1,)), spaces.Discrete(2), "cpu", n_envs, prioritized=True, **options
    )
    for _ in range(added):
        add(buffer)
    return buffer


def add(buffer):
    places, zeros = buffer.pos * buffer.n_envs + np.arange(buffer.n_envs)[:, None], np.zeros(buffer.n_envs)
    buffer.add(places, places, zeros, zeros, zeros, [{}] * buffer.n_envs)


def leaves(buffer):
    return buffer.priorities[len(buffer.priorities) // 2 :][: buffer.buffer_size * buffer.n_envs]


@pytest.mark.parametrize(("exponent", "correction"), [(0.6, 0.4), (1, 1), (0, 0.5)])
def test_frequencies_and_weights_follow_their_formulas(exponent, correction):
    buffer = numbered(9, 3, 7, priority_exponent=exponent, importance_sampling_exponent=correction)
    errors = np.random.default_rng(0).normal(size=21)
    buffer.update_priorities(np.arange(21), errors)
    chances = (np.abs(errors) + LEAST_ERROR) ** exponent
    chances /= chances.sum()
    np.random.seed(0)
    batches = [buffer.sample(size) for size in (1, 5) for _ in range(5000)]
    for batch in batches[-20:]:
        assert th.equal(batch.observations[:, 0].long(), batch.indices)
        expected = (21 * chances[batch.indices]) ** -correction
        np.testing.assert_allclose(batch.weights[:, 0], expected / expected.max(), rtol=1e-5)
    for some in (batches[:5000], batches[5000:]):
        counts = np.bincount(th.cat([batch.indices for batch in some]))
        assert stats.chisquare(counts, chances * counts.sum()).pvalue > 0.001


@given(st.integers(1, 9), st.integers(1, 3), st.lists(st.tuples(st.integers(0, 99), st.floats(0, 1e30)), max_size=40))
def test_the_tree_follows_a_plain_list(rows, n_envs, events):
    buffer, plain, largest = numbered(rows, n_envs, 1), np.zeros(rows * n_envs), 1.0
    plain[:n_envs] = 1
    for place, error in events:
        if place % 3 == 0:
            plain[buffer.pos * n_envs :][:n_envs] = largest
            add(buffer)
        elif np.float32(error) > 0:
            place %= np.count_nonzero(plain)
            plain[place] = (error + LEAST_ERROR) ** 0.6
            largest = max(largest, plain[place])
            buffer.update_priorities([place], [error])
    np.testing.assert_allclose([buffer.priorities[1], *leaves(buffer)], [plain.sum(), *plain], rtol=1e-5)
    assert plain[buffer.sample(50).indices].all()


def test_a_transition_that_is_not_there_gets_no_priority():
    for index in (-1, 2, 99):
        with pytest.raises(IndexError):
            numbered(4, 1, 2).update_priorities([index], [1.0])


@both_engines
def test_an_update_weighs_each_error_and_turns_it_into_the_priority(engine):
    plain = {"scale_observations": False, "max_grad_norm": None, "tau": 0, "learning_rate": 0.1, "double_q": False}
    layout = {"optimizer_class": th.optim.SGD}
    model = small(TwoTimescaleDQN, prioritized_replay=True, engine=engine, policy_kwargs=layout, **plain).learn(100)
    state = model._stream.get_state()
    batch = model._stream.sampling(model.replay_buffer.sample, 8)
    model._stream.set_state(state)
    best = model.q_net_target(batch.next_observations).amax(1, keepdim=True).detach()
    errors = model.q_net(batch.observations).gather(1, batch.actions) - batch.rewards
    errors = errors - (1 - batch.dones) * batch.discounts * best
    weight = model.q_net.q_net[0].weight
    expected = weight - 0.1 * th.autograd.grad((batch.weights * errors**2 / 2).mean(), weight)[0]
    model.train(1)
    assert batch.weights.min() < 0.95
    th.testing.assert_close(weight, expected)
    priorities = (errors.detach().abs()[:, 0] + LEAST_ERROR) ** 0.6
    np.testing.assert_allclose(leaves(model.replay_buffer)[batch.indices], priorities, rtol=1e-4)


@pytest.mark.parametrize(("correction", "limit"), [(1, 1.0), (0, 2.5)])
def test_full_correction_removes_the_bias_towards_rare_rewards(correction, limit):
    """Without any, the value settles where 0.9 v² = 0.1 (10 − v)²."""
    options = {"gamma": 0, "priority_exponent": 1, "batch_size": 256, "buffer_size": 10**4, "train_freq": 1}
    model = small(
        TwoTimescaleTD,
        OneState([0, 10]),
        actor=lambda observations: np.random.random(1) < 0.1,
        prioritized_replay=True,
        importance_sampling_exponent=correction,
        **options,
    )
    assert model.learn(3000).predict_value(np.zeros(1)) == pytest.approx(limit, abs=0.25)


@off_policy
@both_engines
@pytest.mark.filterwarnings("error")
def test_every_class_resumes_bit_for_bit_and_agrees_with_the_buffers_own_methods(kind, engine, tmp_path):
    settings = {"prioritized_replay": True, "n_steps": 3, "buffer_size": 60, "engine": engine}
    assert_resumes(kind, lambda: make_vec_env(task(kind), 2), tmp_path / "run", **settings)
    models = []
    for plain in (False, True):
        with ExitStack() as stack:
            if plain:
                stack.enter_context(mock.patch("sb3_twotimescale.buffers.building.why_not_stock", lambda *_: "a test"))
            models.append(small(kind, make_vec_env(task(kind), 2), **settings).learn(200))
    assert_same(*models)
    assert len(set(leaves(models[0].replay_buffer))) > 10


@pytest.mark.parametrize("case", ["frames", "dict"])
def test_the_frame_buffer_and_dict_observations(case, tmp_path):
    space = spaces.Box(0, 255, (36, 36, 1), np.uint8) if case == "frames" else spaces.Dict(x=spaces.Box(0, 1, (2,)))
    env = make_vec_env(lambda: Sampled(space), 2)
    env, policy = (VecFrameStack(env, 2), "CnnPolicy") if case == "frames" else (env, "MultiInputPolicy")
    model = small(TwoTimescaleDQN, env, policy, prioritized_replay=True).learn(60)
    assert isinstance(model.replay_buffer, ExtendedFrameStackReplayBuffer) == (case == "frames")
    assert len(set(leaves(model.replay_buffer))) > 10
    model.save_checkpoint(tmp_path / "run")
    with pytest.warns(UserWarning, match="new episodes"):
        loaded = TwoTimescaleDQN.load_checkpoint(tmp_path / "run", env, device="cpu")
    np.testing.assert_array_equal(loaded.replay_buffer.priorities, model.replay_buffer.priorities)
    assert more(loaded, 20)._n_updates > model._n_updates


def test_the_exponents_can_be_annealed():
    def trained(value):
        anneal = At(50, lambda model: setattr(model, "importance_sampling_exponent", value))
        return weights(small(TwoTimescaleDQN, prioritized_replay=True).learn(100, anneal))

    np.testing.assert_array_equal(trained(0.4), weights(small(TwoTimescaleDQN, prioritized_replay=True).learn(100)))
    assert (trained(1.0) != trained(0.4)).any()


@pytest.mark.filterwarnings("ignore:Updates run on the slower")
def test_what_cannot_be_prioritised_is_refused(tmp_path):
    own = type("Own", (TwoTimescaleDQN,), {"compute_loss": lambda self, batch: self.q_net(batch.observations).mean()})
    small(TwoTimescaleDQN).save_replay_buffer(tmp_path / "uniform")
    for kind, settings, use, message in [
        (own, {}, lambda model: model.learn(40), "must give a Loss with `priorities`"),
        (TwoTimescaleDQN, {"replay_buffer_class": HerReplayBuffer}, id, "combined with HerReplayBuffer"),
        (TwoTimescaleDQN, {"optimize_memory_usage": True}, id, "combined with `optimize_memory_usage`"),
        (TwoTimescaleDQN, {}, lambda model: model.load_replay_buffer(tmp_path / "uniform"), "`prioritized_replay`"),
    ]:
        with pytest.raises(ValueError, match=message):
            use(small(kind, prioritized_replay=True, **settings))
