"""Stock models and ONNX files match `predict`, on raw observations and without this package."""

import pickle
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_twotimescale import (
    PowerLaw,
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleSAC,
    TwoTimescaleTD,
)
from sb3_twotimescale.buffers.replay import Transitions
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from sb3_twotimescale.export import samples, sources
from tests.support import SMALL, Sampled, actions_for, assert_same, more, small, weights, zero_weights

UNSCALED_BOX = spaces.Box(50, 250, (3,))
IMAGE_SPACE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SHIFTED_DISCRETE = spaces.Discrete(3, start=-1)
BOX_ACTIONS = spaces.Box(-0.5, 2, (2,))
DICT_SPACE = spaces.Dict(image=IMAGE_SPACE, wide=UNSCALED_BOX, action=spaces.Discrete(4, start=2))
# (algorithm class, observation space, action space, VecNormalize kwargs or None, model kwargs)
CASES = {
    **{
        f"scaled {algorithm.__name__}": (algorithm, UNSCALED_BOX, actions_for(algorithm, spaces.Discrete(3)), None, {})
        for algorithm in SMALL
    },
    **{
        f"normalised {algorithm.__name__}": (
            algorithm,
            UNSCALED_BOX,
            actions_for(algorithm, SHIFTED_DISCRETE),
            {"clip_obs": 1.0},
            {},
        )
        for algorithm in SMALL
    },
    "discrete": (TwoTimescaleDQN, spaces.Discrete(9, start=-4), SHIFTED_DISCRETE, None, {}),
    "multi-discrete": (TwoTimescaleA2C, *[spaces.MultiDiscrete([3, 4], start=[1, -2])] * 2, None, {}),
    "binary": (TwoTimescalePPO, spaces.MultiBinary(5), spaces.MultiBinary(3), None, {}),
    "float64": (TwoTimescalePPO, spaces.Box(0, 9, (2, 3), np.float64), spaces.Box(-1, 1, (2, 2)), {}, {}),
    "gsde": (
        TwoTimescalePPO,
        UNSCALED_BOX,
        BOX_ACTIONS,
        None,
        {"use_sde": True, "policy_kwargs": {"squash_output": True}},
    ),
    "sac with gsde": (TwoTimescaleSAC, UNSCALED_BOX, BOX_ACTIONS, None, {"use_sde": True, "ent_coef": 0.2}),
    "image": (TwoTimescaleA2C, IMAGE_SPACE, BOX_ACTIONS, None, {"policy": "CnnPolicy"}),
    "dict": (
        TwoTimescaleQRDQN,
        DICT_SPACE,
        SHIFTED_DISCRETE,
        {"norm_obs_keys": ["wide"]},
        {"policy": "MultiInputPolicy"},
    ),
}
SB3_ONLY_SCRIPT = """
import pickle, sys
sys.modules["sb3_twotimescale"] = sys.modules["numba"] = None
results = {}
for name, (algorithm, observations) in pickle.load(open("inputs", "rb")).items():
    algorithm.load(name, device="cpu").save("resaved")
    model = algorithm.load("resaved", device="cpu")
    results[name] = model.predict(observations, deterministic=True)[0]
    if name.endswith("TD"):
        results[name] = model.q_net(model.policy.obs_to_tensor(observations)[0])[:, 0].detach().numpy()
pickle.dump(results, open("results", "wb"))
"""


def make_case(algorithm, observation_space, action_space, normalize_kwargs, settings):
    """Return a model with large random weights, raw observations, and the model's predictions for them."""
    env = make_vec_env(lambda: Sampled(observation_space, action_space), 20, seed=0)
    observations = env.reset()
    if normalize_kwargs is not None:
        env = VecNormalize(env, **normalize_kwargs)
        env.reset()
    model = small(algorithm, env, engine="torch", **settings)
    generator = th.Generator().manual_seed(1)
    policy_inputs = observations if normalize_kwargs is None else env.normalize_obs(observations)
    input_tensors, _ = model.policy.obs_to_tensor(policy_inputs)
    batch = Transitions(input_tensors, None, None, None, th.full((1, 1), 5.0), th.zeros(1, 1))
    for tensor, value in model._make_statistics().compute_update(batch, th.linspace(-1, 5, 20)):
        tensor.data.copy_(value.detach())
    for _ in range(50):  # a constant output would hide preprocessing errors
        for parameter in model.policy.parameters():
            scale = 2 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0
            parameter.data.normal_(0, scale, generator=generator)
        if algorithm is TwoTimescaleTD:
            expected = model.predict_value(policy_inputs)
        else:
            expected, _ = model.predict(policy_inputs, deterministic=True)
        _, counts = np.unique(expected, axis=0, return_counts=True)
        if counts.max() <= 18:
            return model, observations, expected
    raise AssertionError(
        f"{algorithm.__name__} has nearly constant outputs on {observation_space} for all sampled weights"
    )


@pytest.fixture(scope="module")
def cases():
    return {name: make_case(*case) for name, case in CASES.items()}


def test_stock_zip_matches_predict_without_this_package(cases, tmp_path):
    inputs = {}
    for name, (model, observations, _) in cases.items():
        stock = model.to_stock()
        stock.save(tmp_path / name)
        inputs[name] = type(stock), observations
    (tmp_path / "inputs").write_bytes(pickle.dumps(inputs))
    subprocess.run([sys.executable, "-c", SB3_ONLY_SCRIPT], cwd=tmp_path, check=True)
    results = pickle.loads((tmp_path / "results").read_bytes())
    for name, (_, _, expected) in cases.items():
        np.testing.assert_allclose(results[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
def test_onnx_file_matches_predict(cases, name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, observations, expected = cases[name]
    model.save(tmp_path / "model")
    for instance in (model, type(model).load(tmp_path / "model")):
        instance.export(tmp_path / "policy.onnx")
        inputs = observations if isinstance(observations, dict) else {"observation": observations}
        [result] = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", [TwoTimescaleDQN, TwoTimescaleQRDQN, TwoTimescaleA2C, TwoTimescalePPO])
def test_stock_model_trains_and_export_does_not_affect_original(algorithm, tmp_path):
    pytest.importorskip("onnx")
    model = small(algorithm, "MountainCar-v0", gamma=0.9).learn(40)
    model.export(tmp_path / "policy.onnx")
    stock = model.to_stock()
    stock.set_env(make_vec_env("MountainCar-v0"))
    assert stock.gamma == 0.9
    assert (weights(stock.learn(40)) != weights(model)).any()
    assert_same(more(model, 40), small(algorithm, "MountainCar-v0", gamma=0.9).learn(80))


needs_onnx = pytest.mark.skipif(find_spec("onnxruntime") is None, reason="needs the onnx extra")


def make_model_with_extractor(function, env=None, algorithm=TwoTimescaleA2C, policy="MlpPolicy"):
    """A model whose features are `function(observations)`, of shape (batch, 3)."""

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 3)

        def forward(self, observations):
            return function(observations)

    settings = {"engine": "torch", "policy_kwargs": {"features_extractor_class": Extractor}}
    return small(algorithm, env or Sampled(action_space=BOX_ACTIONS), policy, **settings)


def transform_if_value_is_large(observations):
    if observations.abs().max() > 1000:
        return observations / 1000
    return observations


def transform_if_batch_size_is_one(observations):
    return observations if len(observations) > 1 else -observations


def check_shape_and_values(observations):
    assert observations.isfinite().all()
    if observations.shape[1] != 3 or th.zeros(1).sum() > 0:
        raise ValueError
    return th.where(observations > 0, observations, 2 * observations)


@needs_onnx
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (transform_if_value_is_large, r"test_export.py:\d+ \(`if observations.abs"),
        (lambda observations: th.as_tensor(np.tanh(observations.numpy())), "Python or NumPy value"),
        (transform_if_batch_size_is_one, "in a batch of size 1"),
        (lambda observations: th.stack(list(observations)), "fails for a batch of size"),
    ],
)
def test_export_rejects_untraceable_policy(function, message, tmp_path):
    path = tmp_path / "policy.onnx"
    path.write_text("previous content")
    with pytest.raises(ValueError, match=message):
        make_model_with_extractor(function).export(path)
    assert path.read_text() == "previous content"


@needs_onnx
@pytest.mark.filterwarnings("error")
def test_export_accepts_shape_checks_and_assertions(tmp_path):
    make_model_with_extractor(check_shape_and_values).export(tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").exists()


@needs_onnx
@pytest.mark.parametrize("algorithm", [TwoTimescaleDQN, TwoTimescaleA2C])
def test_export_checks_overridden_predict_on_stored_observations(algorithm, tmp_path):
    class OverriddenPredict(algorithm):
        special_value = None

        def predict(self, observation, *args, **kwargs):
            actions, state = super().predict(observation, *args, **kwargs)
            return np.where(observation[:, 0] == self.special_value, 1 - actions, actions), state

    model = small(OverriddenPredict, Sampled(), engine="torch").learn(40)
    model.export(tmp_path / "equal.onnx")
    model.special_value = getattr(model, model.BUFFER).observations.reshape(-1, 3)[2, 0]
    with pytest.raises(ValueError, match=r"the graph gives \d and `OverriddenPredict.predict` gives \d"):
        model.export(tmp_path / "different.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["equal.onnx"]


@needs_onnx
def test_export_tolerates_argmax_ties_and_rounding_of_large_inputs(tmp_path):
    class LastOfTiedActions(TwoTimescaleDQN):
        def predict(self, observation, *args, **kwargs):
            return np.ones(len(observation), np.int64), None

    zero_weights(small(LastOfTiedActions, Sampled(), engine="torch")).export(tmp_path / "ties.onnx")
    large_offset_space = spaces.Box(1e6, 1e6 + 5, (3,))
    model, _, _ = make_case(TwoTimescalePPO, large_offset_space, BOX_ACTIONS, {}, {})
    model.get_vec_normalize_env().obs_rms.mean[:] = 1e6 + 2.53
    model.get_vec_normalize_env().obs_rms.var[:] = 2
    model.export(tmp_path / "large_offset.onnx")
    assert len(list(tmp_path.iterdir())) == 2


def test_verification_samples_include_frame_buffer_rows():
    buffer_options = {"replay_buffer_class": FrameStackReplayBuffer, "replay_buffer_kwargs": {"n_stack": 2}}
    env = make_vec_env(lambda: Sampled(spaces.Box(0, 255, (2, 5), np.uint8)), 2, seed=0)
    model = small(TwoTimescaleDQN, env, engine="torch", **buffer_options).learn(8)
    observations = samples.sample_observations(model, 16, np.random.default_rng(0))[None]
    assert model.replay_buffer.sample(1).observations[0].tolist() in observations.tolist()


@needs_onnx
def test_export_uses_any_dict_key_as_input_name(tmp_path):
    keys = ["0", "a/b c", "policy.action_net.weight", "placeholder_0", "unused"]
    env = Sampled(spaces.Dict({key: spaces.Box(-1, 1, (3,)) for key in keys}), BOX_ACTIONS)
    model = make_model_with_extractor(
        lambda parts: sum(parts[key] * index for index, key in enumerate(keys[:-1], 1)), env, policy="MultiInputPolicy"
    )
    model.export(tmp_path / "policy.onnx")
    observations = model.get_env().reset()
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    [actions] = session.run(["action"], observations)
    np.testing.assert_allclose(actions, model.predict(observations, deterministic=True)[0], atol=1e-6)


def test_to_stock_rejects_inner_vec_normalize_and_replaced_layers():
    with pytest.raises(ValueError, match="Make VecNormalize the outer wrapper"):
        small(TwoTimescaleA2C, VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)).to_stock()
    model = small(TwoTimescaleA2C)
    model.policy.mlp_extractor.policy_net[1] = th.nn.Softsign()
    with pytest.raises(ValueError, match="layers were changed"):
        model.to_stock()


def test_collected_source_is_self_contained_or_rejected():
    source = sources.collect_source(["sb3_twotimescale.schedules"])  # imports another module of the package
    namespace = {}
    exec(source, namespace)
    assert "import" in source
    assert "from sb3_twotimescale" not in source
    assert namespace["PowerLaw"](0.1, 1, 10).at(10) == PowerLaw(0.1, 1, 10).at(10)
    with pytest.raises(ValueError, match="because it imports"):
        sources.collect_source(["sb3_twotimescale.jit"])


def test_to_stock_rejects_overridden_predict():
    class AlwaysLeft(TwoTimescaleDQN):
        def predict(self, observation, *args, **kwargs):
            return np.array(0), None

    with pytest.raises(ValueError, match="overrides `predict`"):
        small(AlwaysLeft).to_stock()
