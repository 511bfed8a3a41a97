"""With `use_masking`, no illegal action is taken, valued or counted in the entropy."""

import copy
import sys
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_twotimescale import (
    CompilableEnv,
    EvalCallback,
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleTD,
    evaluate_policy,
    make_compiled_env,
)
from sb3_twotimescale.compiled.spaces import get_choice_counts
from sb3_twotimescale.tabular import FiniteMDP, solve
from tests.common.test_checkpoints import assert_resumes
from tests.core.test_compiled_loop import step_by_step
from tests.core.test_presets import assert_same_update
from tests.support import At, assert_same, both_engines, dqn_and_a2c, small, weights

KINDS = [TwoTimescaleDQN, TwoTimescaleQRDQN, TwoTimescaleA2C, TwoTimescalePPO]
masking_class = pytest.mark.parametrize("kind", KINDS)
FIVE = spaces.Discrete(5, start=-2)


class Strict(gym.Env):
    """Draws a new mask at each step, shows it as the observation, and fails on an illegal action."""

    def __init__(self, action_space=FIVE, keyed=False):
        self.action_space, self.counts, self.keyed = action_space, get_choice_counts(action_space), keyed
        box = spaces.Box(0, 1, (self.counts.sum(),))
        self.observation_space = spaces.Dict(x=box) if keyed else box

    def _draw(self):
        draws = [self.np_random.random(count) for count in self.counts]
        self.mask = np.concatenate([(draw > 0.6) | (draw == draw.max()) for draw in draws])
        return {"x": np.float32(self.mask)} if self.keyed else np.float32(self.mask)

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        choices = np.ravel(action - getattr(self.action_space, "start", 0)).astype(int)
        assert self.mask[np.cumsum(self.counts) - self.counts + choices].all(), "an illegal action"
        self.steps += 1
        observation, terminated = self._draw(), self.np_random.random() < 0.1
        self.mask &= not terminated
        return observation, float(choices.sum()), terminated, self.steps == 5, {}

    def get_checkpoint_state(self):
        return {"mask": self.mask, "steps": self.steps}

    def set_checkpoint_state(self, state):
        vars(self).update(state)


def masked(kind, env=None, policy="MlpPolicy", **settings):
    return small(kind, env or make_vec_env(Strict, 2), policy, use_masking=True, **settings)


CASES = [(kind, FIVE) for kind in KINDS] + [
    (TwoTimescalePPO, spaces.MultiDiscrete([3, 4])),
    (TwoTimescaleA2C, spaces.MultiBinary(3)),
]


@both_engines
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("kind", "space"), CASES)
def test_no_illegal_action_in_training_or_after_it(kind, space, keyed, engine, tmp_path):
    env, judged = (make_vec_env(lambda: Strict(space, keyed), n) for n in (2, 3))
    model = masked(kind, env, "MultiInputPolicy" if keyed else "MlpPolicy", engine=engine)
    judges = [judge(judged, eval_freq=40, verbose=0) for judge in (MaskableEvalCallback, EvalCallback)]
    before = weights(model)
    model.learn(200, judges).save(tmp_path / "model")
    assert (weights(model) != before).any()
    assert all(judge.last_mean_reward > 0 for judge in judges)
    for deterministic in (True, False):
        assert evaluate_masked(kind.load(tmp_path / "model", device="cpu"), judged, 20, deterministic)[0] > 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: make_vec_env(Strict, 2),
        lambda: VecNormalize(make_vec_env(Strict, 2), norm_obs=False),
        pytest.param(
            lambda: SubprocVecEnv([Strict] * 2, "fork"),
            marks=pytest.mark.skipif(sys.platform == "win32", reason="fork"),
        ),
    ],
)
def test_the_buffer_has_the_mask_of_each_next_state_also_at_a_time_limit(wrap):
    model = masked(TwoTimescaleDQN, wrap(), cut_returns=False).learn(400)
    model.env.close()
    buffer = model.replay_buffer
    terminal = (buffer.dones > buffer.timeouts)[:200]
    assert terminal.any() and buffer.timeouts.any()
    expected = (buffer.next_observations[:200] == 1) | terminal[..., None]
    np.testing.assert_array_equal(buffer.next_action_masks[:200], expected)
    batch = buffer.sample(100)
    assert th.equal(batch.next_action_masks, (batch.next_observations == 1) | (batch.dones == 1))


def test_a_vec_env_that_hides_the_last_mask_is_told_how_to_give_it():
    class Own(DummyVecEnv):
        def step_wait(self):
            return super().step_wait()

    class Telling(Strict):
        def step(self, action):
            return *super().step(action)[:4], {"next_action_masks": self.mask}

    with pytest.raises(ValueError, match=r'info\["next_action_masks"\]'):
        masked(TwoTimescaleDQN, Own([Strict])).learn(100)
    assert_same(*(masked(TwoTimescaleDQN, env).learn(100) for env in (Own([Telling]), DummyVecEnv([Strict]))))


def restricted_problem():
    """Each state lacks one of three actions."""
    rng = np.random.default_rng(0)
    available = np.arange(3) != np.arange(4)[:, None] % 3
    transitions = rng.dirichlet(np.ones(4) / 2, (4, 3)) * available[..., None]
    return FiniteMDP(transitions, rewards=-1 - 2 * rng.random((4, 3)), layout="sas", available=available), available


@pytest.mark.parametrize(("kind", "settings"), [(KINDS[0], {}), (KINDS[0], {"double_q": False}), (KINDS[1], {})])
def test_q_values_are_those_of_the_restricted_problem(kind, settings):
    """The values of illegal actions are never trained, so they would mislead a target that looked at them."""
    mdp, available = restricted_problem()
    env = make_compiled_env(mdp, n_envs=4, seed=0, max_episode_steps=3)
    options = {"gamma": 0.7, "batch_size": 64, "buffer_size": 10**5, "exploration_final_eps": 0.5, "train_freq": 1}
    model = masked(kind, env, n_steps=1, policy_kwargs={"net_arch": [32]}, **options, **settings).learn(80_000)
    values = model.policy.answering_network()(th.arange(4)).detach()
    values = values.mean(1) if kind is TwoTimescaleQRDQN else values
    np.testing.assert_allclose(values.numpy()[available], solve(mdp, gamma=0.7).q_values[available], rtol=0.02)


@masking_class
@pytest.mark.parametrize("mode", ["compiled", "python", "callback"])
def test_all_loops_give_the_same_weights(kind, mode):
    def trained():
        problem = restricted_problem()[0]
        env = make_compiled_env(problem, n_envs=2, seed=0, max_episode_steps=4) if mode == "compiled" else None
        return masked(kind, env).learn(300, At(0, id) if mode == "callback" else None)

    with step_by_step():
        reference = trained()
    model = trained()
    assert "Loop: compiled" in model.explain()
    assert_same(model, reference)
    for each in (model, reference):
        each.env.seed(1)
    assert evaluate_policy(model, model.env) == evaluate_masked(reference, reference.env)


@masking_class
@both_engines
@pytest.mark.filterwarnings("error")
def test_a_masked_run_resumes_bit_for_bit(kind, engine, tmp_path):
    def env():
        return VecFrameStack(make_vec_env(Strict, 2), 2)

    assert_resumes(kind, env, tmp_path / "run", use_masking=True, engine=engine)


@both_engines
@pytest.mark.parametrize("space", [spaces.Discrete(5), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(2)])
def test_masked_ppo_makes_the_updates_of_maskable_ppo(space, engine):
    options = {"n_steps": 48, "batch_size": 32, "n_epochs": 3, "ent_coef": 0.1, "seed": 0, "device": "cpu"}
    envs = [make_vec_env(lambda: Strict(space), 2) for _ in range(2)]
    ours = TwoTimescalePPO("MlpPolicy", envs[0], preset="sb3", use_masking=True, engine=engine, **options)
    stock = MaskablePPO("MlpPolicy", envs[1], **options)
    callback, _ = (model._setup_learn(1000)[1] for model in (ours, stock))
    for _ in range(3):
        ours.collect_rollouts(ours.env, callback, ours.rollout_buffer, ours.n_steps)
        stock.rollout_buffer, stream = copy.deepcopy(ours.rollout_buffer), copy.deepcopy(ours._stream)
        np.testing.assert_array_equal(stock.rollout_buffer.action_masks, stock.rollout_buffer.observations)
        ours.train()
        stream.sampling(stock.train)
        assert_same_update(ours, stock)


def test_masked_models_come_from_and_go_to_maskable_ppo(tmp_path):
    env = make_vec_env(lambda: Strict(spaces.Discrete(5)), 20)
    observations = env.reset()

    def actions(model):
        return model.predict(observations[::-1].copy(), deterministic=True, action_masks=observations)[0]

    for kind in (TwoTimescalePPO, TwoTimescaleA2C):
        model = masked(kind, env, MaskableActorCriticPolicy).learn(400)
        assert model.policy.scale_values
        model.to_stock().save(tmp_path / "ours")
        np.testing.assert_array_equal(actions(MaskablePPO.load(tmp_path / "ours")), actions(model))
    (stock := MaskablePPO("MlpPolicy", env, device="cpu")).save(tmp_path / "stock")
    np.testing.assert_array_equal(actions(TwoTimescalePPO.from_stock(tmp_path / "stock", env)), actions(stock))
    with pytest.raises(ValueError, match="Use `export`"):
        masked(TwoTimescaleDQN).to_stock()


@pytest.mark.parametrize(("kind", "space"), CASES)
def test_an_onnx_file_takes_the_masks_as_an_input(kind, space, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = masked(kind, make_vec_env(lambda: Strict(space), 30)).learn(600)
    observations, masks = model.env.reset(), model.env.reset() == 1
    model.export(tmp_path / "policy.onnx")
    [actions] = runtime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": observations, "action_masks": masks}
    )
    np.testing.assert_array_equal(actions, model.predict(observations, deterministic=True, action_masks=masks)[0])


def test_td_evaluates_a_masked_policy():
    model = small(TwoTimescaleTD, make_vec_env(Strict, 2), actor=masked(TwoTimescalePPO)).learn(60)
    assert evaluate_policy(model, model.env)[0] > 0


BAD_MASKS = [
    (np.zeros(5, bool), "allows no action"),
    (np.ones(4, bool), r"has the shape \(4,\)"),
    ([0, 1, 2, 3, 4], "must hold only True and False"),
]


@dqn_and_a2c
@pytest.mark.parametrize(("mask", "message"), BAD_MASKS)
@pytest.mark.parametrize("loop", [nullcontext, step_by_step])
def test_a_bad_mask_is_named(kind, mask, message, loop):
    class Faulty(Strict):
        fails = False

        def action_masks(self):
            return mask if self.fails and self.steps == 2 else self.mask

    model = masked(kind, make_vec_env(Faulty, 2)).learn(40)
    model.env.env_method("set_wrapper_attr", "fails", True, indices=1)
    with pytest.raises(ValueError, match=rf"mask of env 1 at step \d+ {message}"), loop():
        model.learn(100)
    assert np.isfinite(weights(model)).all()
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros(5), action_masks=mask)


def _reset(state, params, rng):
    pass


def _count(state, action, params, rng):
    state[0] += 1
    return 0.0, False


def _dead_end(state, mask, params):
    mask[:] = state[0] != 30


@dqn_and_a2c
def test_a_compiled_env_without_a_legal_action_is_named(kind):
    env = CompilableEnv(_reset, _count, spaces.Box(0, 99, (1,)), spaces.Discrete(2), action_masks=_dead_end)
    with pytest.raises(ValueError, match="mask of env 0 at step 30 allows no action"):
        masked(kind, make_compiled_env(env)).learn(100)


@dqn_and_a2c
def test_predict_takes_masks_exactly_if_the_model_does(kind):
    model = masked(kind).learn(40)
    assert model.predict(np.zeros(5), action_masks=[0, 0, 0, 0, 1])[0] == 2
    assert set(model.predict(np.zeros((300, 5)), action_masks=[[1, 0, 0, 1, 0]] * 300)[0]) == {-2, 1}
    with pytest.raises(ValueError, match="`predict` needs `action_masks`"):
        model.predict(np.zeros(5))
    with pytest.raises(ValueError, match=r"these observations need \(3, 5\)"):
        model.predict(np.zeros((3, 5)), action_masks=np.ones((5, 3)))
    with pytest.raises(ValueError, match="only for a model that was built with `use_masking=True`"):
        small(kind).predict(np.zeros(4), action_masks=[1, 1])


def test_what_cannot_be_masked_is_refused():
    for build, message in [
        (lambda: masked(TwoTimescaleDQN, "CartPole-v1"), "`ActionMasker` adds one"),
        (lambda: masked(TwoTimescalePPO, "Pendulum-v1"), "require a discrete `action_space`"),
        (lambda: small(TwoTimescalePPO, policy=MaskableActorCriticPolicy), "has `use_masking=False`"),
        (lambda: masked(TwoTimescaleDQN, replay_buffer_class=HerReplayBuffer), "combined with HerReplayBuffer"),
        (lambda: setattr(masked(TwoTimescaleDQN), "use_masking", False), "can't change once the model is built"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
