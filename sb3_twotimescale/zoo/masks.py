"""Pass action masks to the agent in ``enjoy`` and ``record-video``, whose loops call ``predict`` without them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from rl_zoo3.utils import ALGOS
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.zoo import CLASS_NAMES

#: The last result of the zoo's ``create_test_env``.
_test_env: VecEnv | None = None


def capture_test_env(original: Callable[..., VecEnv], *args: object, **kwargs: object) -> VecEnv:
    """Call the zoo's ``create_test_env``, and store the result as the source of the masks."""
    global _test_env
    _test_env = original(*args, **kwargs)
    return _test_env


class _MaskedModelLoader:
    """Replaces a class in the zoo's ``ALGOS``. A loaded model with ``use_masking`` gets the masks of the test env."""

    def __init__(self, algorithm_class: type[BaseAlgorithm]) -> None:
        self.algorithm_class = algorithm_class

    def load(self, *args: Any, **kwargs: Any) -> BaseAlgorithm:
        model = self.algorithm_class.load(*args, **kwargs)
        original_predict: Callable[..., tuple] = model.predict

        def predict_with_masks(*args: object, **kwargs: object) -> tuple:
            assert _test_env is not None
            return original_predict(*args, **kwargs, action_masks=get_action_masks(_test_env))

        if getattr(model, "use_masking", False):
            model.predict = predict_with_masks  # type: ignore[method-assign]
        return model


@contextmanager
def enable_action_masks() -> Iterator[None]:
    """Within the block, the zoo loads the ``tt_`` algorithms through ``_MaskedModelLoader``."""
    global _test_env
    loaders = {name: _MaskedModelLoader(ALGOS[name]) for name in CLASS_NAMES}
    try:
        with patch.dict(ALGOS, loaders):
            yield
    finally:
        _test_env = None
