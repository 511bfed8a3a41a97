"""Type annotations in a user's class are not overrides. Python 3.14 stores them as a function in the class dict."""

import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_twotimescale import TwoTimescaleDQN
from sb3_twotimescale.engines.recognition import class_changes
from tests.support import small


class AnnotatedExtractor(BaseFeaturesExtractor):
    scale: float = 2.0

    def __init__(self, observation_space):
        super().__init__(observation_space, observation_space.shape[0])

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.scale * observations


class AnnotatedPolicy(DQNPolicy):
    label: str = "policy"


class AnnotatedDQN(TwoTimescaleDQN):
    label: str = "model"


class AnnotatedCallback(BaseCallback):
    step_count: int = 0

    def _on_step(self) -> bool:
        self.step_count += 1
        return True


def test_annotated_classes_train_on_fused_engine():
    policy_kwargs = {"features_extractor_class": AnnotatedExtractor}
    model = small(AnnotatedDQN, policy=AnnotatedPolicy, policy_kwargs=policy_kwargs).learn(40, AnnotatedCallback())
    assert model.engine_name == "fused"


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (AnnotatedExtractor, {"forward"}),
        (AnnotatedPolicy, set()),
        (AnnotatedDQN, set()),
        (AnnotatedCallback, {"_on_step"}),
    ],
)
def test_annotations_are_not_overrides(cls, expected):
    assert class_changes(cls).keys() == expected


@pytest.mark.parametrize("name", ["__annotate__", "__annotate_func__"])
def test_annotation_function_is_ignored_on_every_python_version(name):
    cls = type("Policy", (DQNPolicy,), {name: lambda format: {"label": str}})
    assert class_changes(cls) == {}
