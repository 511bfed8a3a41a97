"""What SB3 lets users do to a model works here too, or is refused with the cause."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO
from sb3_twotimescale.core.plan import Plan
from sb3_twotimescale.engines.fingerprint import Fingerprint
from tests.continuous.test_updates import fixed_noise
from tests.support import CONTINUOUS, SMALL, At, Sampled, assert_same, both_engines, dqn_and_a2c, more, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:Updates run on the slower")


def layers(model):
    return [module for module in model.policy.modules() if isinstance(module, nn.Linear)]


def learner_of(model):
    return getattr(model, "critic", model.policy)


def buffer_of(model):
    return getattr(model, model.BUFFER)


def patch(owner, name, change):
    """Patch a method so that ``change`` gets its result."""
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: change(method(*args, **kwargs)))


def halve_rewards(step):
    return step[0], step[1] / 2, *step[2:]


def predict_from_a_thread(model, _):
    with ThreadPoolExecutor(1) as executor:
        action, _ = executor.submit(model.predict, np.ones(4), deterministic=True).result()
    assert action.shape == model.action_space.shape


def replace_layer(model, _):
    owner = [x for x in learner_of(model).modules() if isinstance(x, nn.Sequential)][hasattr(model, "rollout_buffer")]
    owner[1] = nn.Softplus()


def new_optimizer(model, _):
    trained = [p for group in learner_of(model).optimizer.param_groups for p in group["params"]]
    learner_of(model).optimizer = th.optim.SGD(trained, momentum=0.5)


def prune_layers(model, _):
    for layer in [x for x in layers(model) if x.in_features == 8]:  # in the targets too, to keep the same order
        prune.l1_unstructured(layer, "weight", 0.3)


def copy_policy(model, _):
    if not any(module._forward_pre_hooks for module in model.policy.modules()):  # torch can't copy a pruned layer
        model.policy = copy.deepcopy(model.policy)


def hook_gradient(model, _):
    if (bias := layers(model)[0].bias).requires_grad:
        bias.register_hook(lambda grad: -grad)


def scale_data(model, _):
    for parameter in model.policy.parameters():
        parameter.data = parameter.data * 0.9


ACTIONS = {
    "freeze": lambda model, _: layers(model)[0].requires_grad_(False),
    "thaw": lambda model, _: model.policy.requires_grad_(True),
    "hook output": lambda model, _: layers(model)[0].register_forward_hook(lambda _, __, output: output.clamp(max=0.1)),
    "hook gradient": hook_gradient,
    "hook optimiser": lambda model, _: learner_of(model).optimizer.register_step_post_hook(
        lambda *_: layers(model)[0].bias.data.mul_(0.9)
    ),
    "unhook": lambda model, _: layers(model)[0]._forward_hooks.clear(),
    "patch layers": lambda _, stack: stack.enter_context(patch(nn.Linear, "forward", lambda y: y.clamp(min=-0.2))),
    "patch one layer": lambda model, _: setattr(layers(model)[0], "forward", lambda x: x.repeat(1, 2)),
    "patch distribution": lambda _, stack: stack.enter_context(patch(CategoricalDistribution, "log_prob", th.tanh)),
    "patch env": lambda _, stack: stack.enter_context(patch(DummyVecEnv, "step_wait", halve_rewards)),
    "patch samples": lambda _, stack: stack.enter_context(
        patch(NStepReplayBuffer, "_get_samples", lambda batch: batch._replace(rewards=-batch.rewards))
    ),
    "assign gamma": lambda model, _: setattr(model, "gamma", 0.5),
    "assign rate": lambda model, _: setattr(model, "learning_rate", 0.02),
    "assign loss settings": lambda model, _: vars(model).update(
        ent_coef=0.5, double_q=False, loss="huber", target_entropy=1.0, target_policy_noise=0.1
    ),
    "assign decay": lambda model, _: learner_of(model).optimizer.param_groups[0].update(weight_decay=0.5),
    "replace rewards": lambda model, _: setattr(buffer_of(model), "rewards", buffer_of(model).rewards * 2),
    "replace with doubles": lambda model, _: setattr(buffer_of(model), "rewards", np.float64(buffer_of(model).rewards)),
    "replace layer": replace_layer,
    "replace optimiser": new_optimizer,
    "clear optimiser": lambda model, _: learner_of(model).optimizer.state.clear(),
    "replace data": scale_data,
    "load vector": lambda model, _: model.policy.load_from_vector(weights(model) / 2),
    "copy policy": copy_policy,
    "prune": prune_layers,
    "predict from a thread": predict_from_a_thread,
}


class Script(BaseCallback):
    def __init__(self, script, stack):
        super().__init__()
        self.script, self.stack, self.fingerprints = script, stack, set()  # those made since the last action

    def _on_step(self):
        for step, name in self.script:
            if step == self.num_timesteps:
                ACTIONS[name](self.model, self.stack)
                self.fingerprints.clear()
        return True

    def distrust_fingerprints(self):
        """Let every action, whatever it does, spoil all fingerprints."""
        init = Fingerprint.__init__
        own = {"__init__": lambda x, *parts: self.fingerprints.add(x) or init(x, *parts)}
        self.stack.enter_context(mock.patch.multiple(Fingerprint, **own, holds=lambda x: x in self.fingerprints))


def scripted_weights(kind, script, quick):
    """Both engines choose actions from the same noise here. The plain model recognises nothing and trusts no check."""
    layout = {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"eps": 0.01}}
    model = small(kind, learning_rate=0.01, policy_kwargs=layout, engine="auto" if quick else "torch")
    multinomial = th.multinomial

    def from_the_stream(probabilities, *args):
        if is_in_torch_dispatch_mode():
            return multinomial(probabilities, *args)
        bits = model._stream.rng.integers(2**32, size=probabilities.shape, dtype=np.uint32)
        return (probabilities / -th.tensor(((bits >> 9) + 0.5) / 2**23).log()).argmax(1, keepdim=True)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(th, "multinomial", from_the_stream))
        stack.enter_context(fixed_noise())
        callback = Script(script, stack)
        if not quick:
            for module in ("buffers.building", "buffers.rollouts", "envs.stepping"):
                stack.enter_context(mock.patch(f"sb3_twotimescale.{module}.why_not_stock", lambda *_: "it is a test"))
            callback.distrust_fingerprints()
        return weights(model.learn(60, callback))


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C, TwoTimescalePPO, *CONTINUOUS])
@settings(max_examples=int(os.environ.get("USER_ACTION_EXAMPLES", 8)))
@example([(28, "prune"), (44, "replace optimiser")])
@example([(2, "replace optimiser"), (4, "assign decay")])
@given(st.lists(st.tuples(st.integers(1, 55), st.sampled_from(list(ACTIONS))), min_size=3, max_size=7))
def test_after_any_user_actions_the_quick_and_the_plain_path_agree(kind, script):
    np.testing.assert_allclose(*(scripted_weights(kind, script, quick) for quick in (True, False)), atol=2e-5)


@pytest.mark.parametrize("name", ACTIONS)
def test_each_action_has_its_effect_on_the_quick_path(name):
    kind = TwoTimescaleDQN if name in ("patch samples", "replace with doubles", "replace layer") else TwoTimescaleA2C
    quick, plain = (scripted_weights(kind, [(33, name)], quick) for quick in (True, False))
    np.testing.assert_allclose(quick, plain, atol=2e-5)
    harmless = name in ("thaw", "unhook", "replace with doubles", "copy policy", "predict from a thread")
    assert np.allclose(quick, scripted_weights(kind, [], True), atol=2e-5) == harmless


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        (TwoTimescaleDQN, ReplayBuffer, "add"),
        (TwoTimescaleDQN, QNetwork, "forward"),
        (TwoTimescaleDQN, BasePolicy, "predict"),
        (TwoTimescaleDQN, th.optim.Adam, "step"),
        (TwoTimescaleA2C, DummyVecEnv, "step_wait"),
        (TwoTimescaleA2C, RolloutBuffer, "compute_returns_and_advantage"),
        (TwoTimescalePPO, RolloutBuffer, "get"),
        (TwoTimescalePPO, ActorCriticPolicy, "evaluate_actions"),
    ],
)
def test_a_patched_method_is_called_every_time(kind, owner, name):
    model, calls = small(kind).learn(40), []
    with patch(owner, name, lambda result: calls.append(1) or result):
        more(model, 100)
    assert len(calls) >= 10
    assert "stock method" not in model.explain()


@pytest.mark.parametrize(("stock", "kind"), [(A2C, TwoTimescaleA2C), (PPO, TwoTimescalePPO), (DQN, TwoTimescaleDQN)])
def test_callbacks_see_the_stock_locals_and_metrics_at_every_step(stock, kind):
    def seen(model):
        late = []
        model.learn(100, lambda names, _: late.append({*names, *model.logger.name_to_value}) or True)
        return set.intersection(
            *(names for names in late[-19:] if "train/n_updates" in names or kind is not TwoTimescaleDQN)
        )

    ours, theirs = seen(small(kind)), seen(stock("MlpPolicy", "CartPole-v1", seed=0, **SMALL[kind]))
    assert "train/n_updates" in theirs
    assert theirs - ours <= {"rollout", "gradient_steps"}


def test_a_callback_may_keep_the_arrays_of_each_rollout():
    class Keeper(At):
        def _on_rollout_end(self):
            kept.append(self.model.rollout_buffer.observations)

    kept = []
    small(TwoTimescaleA2C).learn(10, Keeper(0, None))
    assert (kept[0] != kept[-1]).any()


def test_a_wrapper_sees_its_own_attributes_and_is_never_patched():
    class Tally(VecEnvWrapper):
        steps = 0

        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            self.steps += 1
            return self.venv.step_wait()

    env = VecNormalize(Tally(make_vec_env("CartPole-v1")))
    untouched = At(30, lambda _: "step_wait" not in {*vars(env.venv), *vars(env.unwrapped)} and type(env.venv) is Tally)
    assert small(TwoTimescaleDQN, env).learn(40, untouched).num_timesteps == env.venv.steps == 40


def test_an_overridden_normalisation_reaches_the_update():
    class Negated(VecNormalize):
        def normalize_reward(self, reward):
            return -super().normalize_reward(reward)

    stock, own = (
        small(TwoTimescaleDQN, kind(make_vec_env("CartPole-v1"))).learn(40) for kind in (VecNormalize, Negated)
    )
    assert (weights(stock) != weights(own)).any()
    assert "Negated.normalize_reward" in own.explain()


def test_an_env_that_holds_the_model_may_change_it():
    class Freezer(gym.Wrapper):
        model = None

        def step(self, action):
            layers(self.model)[0].requires_grad_(self.model.num_timesteps < 30)
            return super().step(action)

    env = Freezer(gym.make("CartPole-v1"))
    env.model = small(TwoTimescaleA2C, env)
    assert_same(env.model.learn(60), small(TwoTimescaleA2C).learn(60, At(31, lambda m: ACTIONS["freeze"](m, None))))


@pytest.mark.parametrize("watcher", ["pixels", "callback"])
def test_a_lander_keeps_its_exhaust_if_anything_could_render_it(watcher):
    pytest.importorskip("Box2D")
    env = gym.make("LunarLander-v3", render_mode="rgb_array")
    pixels = gym.wrappers.ResizeObservation(gym.wrappers.AddRenderObservation(env), (8, 8))
    model = small(TwoTimescaleA2C, pixels if watcher == "pixels" else env)
    model.learn(10, At(0, id) if watcher == "callback" else None)
    assert env.unwrapped.particles
    assert "Exhaust: kept" in model.explain()


@both_engines
@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescalePPO])
def test_a_loop_written_by_hand_trains_like_learn(kind, engine):
    model = small(kind, engine=engine)
    _, callback = model._setup_learn(60)
    while model.num_timesteps < 60:
        if kind is TwoTimescalePPO:
            model.collect_rollouts(model.env, callback, model.rollout_buffer, 20)
            model.train()
        else:
            model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer, learning_starts=20)
            model.train(int(model.num_timesteps > 20))
    assert_same(model, small(kind, engine=engine).learn(60))


@both_engines
def test_predicting_from_another_thread_changes_nothing(engine):
    model, stop = small(TwoTimescaleA2C, engine=engine), threading.Event()

    def predict_until_stopped():
        call_count = 0
        while not stop.wait(1e-4):
            model.predict(np.ones((3, 4)), deterministic=engine == "torch")
            call_count += 1
        return call_count

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(predict_until_stopped)
        try:
            model.learn(1000)
        finally:
            stop.set()
    assert future.result() > 0
    assert_same(model, small(TwoTimescaleA2C, engine=engine).learn(1000))


@dqn_and_a2c
@both_engines
def test_predict_refuses_nan(kind, engine):
    with pytest.raises(ValueError, match="not finite"):
        small(kind, engine=engine).predict([np.nan, 0, 0, 0])


@pytest.mark.parametrize("size", [1, 64, 65, 1000, 2500])
def test_predict_takes_a_batch_of_any_size(size):
    model, observations = small(TwoTimescaleA2C, "Pendulum-v1"), np.random.default_rng(0).normal(size=(size, 3))
    ours, stock = (each.predict(observations, deterministic=True)[0] for each in (model, model.policy))
    np.testing.assert_allclose(ours, stock, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        (TwoTimescaleDQN, lambda m: setattr(m.replay_buffer, "dones", np.zeros(1000, np.float32))),
        (TwoTimescaleDQN, lambda m: setattr(m.replay_buffer, "observations", np.zeros((3, 1, 4), np.float32))),
        (TwoTimescaleDQN, lambda m: setattr(m.replay_buffer, "pos", 10**9)),
        (TwoTimescaleDQN, lambda m: setattr(m.replay_buffer, "timeouts", np.zeros((2, 1), np.float32))),
        (TwoTimescaleDQN, lambda m: m.replay_buffer.actions.fill(7)),
        (TwoTimescaleDQN, lambda m: setattr(layers(m)[0].weight, "data", th.zeros(2, 2))),
        (TwoTimescaleDQN, lambda m: m.policy.optimizer.state[layers(m)[0].weight].update(exp_avg=th.zeros(1))),
        (TwoTimescalePPO, lambda m: setattr(m.policy, "value_net", nn.Linear(8, 255))),
        (TwoTimescalePPO, lambda m: setattr(m.rollout_buffer, "advantages", np.zeros(3, np.float32))),
        (TwoTimescalePPO, lambda m: setattr(m.rollout_buffer, "observations", np.zeros((20, 1, 9), np.float32))),
    ],
)
def test_a_wrong_shape_or_index_is_an_exception(kind, damage):
    with pytest.raises((ValueError, IndexError, RuntimeError)) as caught:
        small(kind).learn(80, At(50, damage))
    assert "diverged" not in str(caught.value)


def test_a_position_past_the_buffer_is_refused_before_a_return_is_cut():
    model = small(TwoTimescaleDQN, engine="torch").learn(40)
    model.replay_buffer.pos = 10**9
    with pytest.raises(ValueError, match="`pos` don't fit"):
        model.learn(10, reset_num_timesteps=False)


@pytest.mark.parametrize("other", [lambda: make_vec_env("CartPole-v1", 4), lambda: Sampled()])
def test_a_replay_buffer_of_other_envs_is_refused_and_ours_is_kept(other, tmp_path):
    small(TwoTimescaleDQN, other()).save_replay_buffer(tmp_path / "buffer")
    model = small(TwoTimescaleDQN).learn(40)
    with pytest.raises(ValueError, match="The replay buffer's"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 40


def test_a_power_law_can_be_logged_as_a_hyperparameter(tmp_path):
    def log(model):
        entry = HParam({"rate": model.learning_rate}, {"rollout/ep_len_mean": 0})
        model.logger.record("hparams", entry, exclude=("stdout", "log", "json", "csv"))

    small(TwoTimescaleA2C, tensorboard_log=str(tmp_path)).learn(20, At(1, log))
    assert any(b"PowerLaw(scale=" in file.read_bytes() for file in tmp_path.rglob("events.*"))


def test_a_model_that_keeps_changing_stops_being_traced():
    def toggle(names, _):
        layers(names["self"])[0].requires_grad_(names["self"].num_timesteps % 10 < 5)
        return True

    model = small(TwoTimescaleA2C).learn(300, toggle)
    assert "keeps changing" in model.explain()


def test_a_callback_that_only_reads_never_makes_the_plan_again():
    model, decide, calls = small(TwoTimescaleDQN).learn(100), Plan._decide, []
    with mock.patch.object(Plan, "_decide", lambda plan: calls.append(1) or decide(plan)):
        more(model, 200, lambda names, _: names["self"].policy.predict(np.zeros(4)))
    assert len(calls) == 2  # before the callbacks start, and after


def test_verbose_names_the_engine_and_both_step_sizes(capsys):
    small(TwoTimescaleDQN, verbose=1, learning_rate=0.25, tau=0.5).learn(1)
    assert "Using the fused engine, with learning_rate=0.25 and tau=0.5\n" in capsys.readouterr().out


def test_a_new_optimiser_gets_both_timescales_even_under_inference_mode():
    model = small(TwoTimescaleA2C)
    expected = [(group["timescale"], len(group["params"])) for group in model.policy.optimizer.param_groups]
    new_optimizer(model, None)
    with th.inference_mode():
        model.predict(np.zeros(4))
    assert [(group["timescale"], len(group["params"])) for group in model.policy.optimizer.param_groups] == expected
