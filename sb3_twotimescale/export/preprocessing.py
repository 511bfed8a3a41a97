"""The preprocessing that a model applies to raw observations before its policy receives them."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sb3_twotimescale.envs.normalization import get_statistics
from sb3_twotimescale.envs.statistics import by_key, fits

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model


def get_normalization_statistics(model: "Model") -> dict[str | None, tuple[ArrayLike, ArrayLike, float]]:
    """Return the mean, standard deviation and ``clip_obs`` of ``VecNormalize``, by Dict key (None for a Box)."""
    normalizer = model.get_vec_normalize_env()
    if normalizer is None or not normalizer.norm_obs:
        return {}
    if not fits(get_statistics(normalizer), model.observation_space):
        raise ValueError(
            "A wrapper outside VecNormalize, such as VecFrameStack, reshapes the normalised observations, so the "
            "policy's input can't be computed from one raw observation. Make VecNormalize the outer wrapper."
        )
    return {
        key: (rms.mean.tolist(), np.sqrt(rms.var + normalizer.epsilon).tolist(), float(normalizer.clip_obs))
        for key, rms in by_key(normalizer.obs_rms).items()
    }


def get_observation_starts(model: "Model") -> dict[str | None, np.ndarray]:
    """Return the ``start`` of each discrete observation space that does not start at 0, by Dict key or None."""
    return {} if model._observation_start is None else by_key(model._observation_start)


def is_value_model(model: "Model") -> bool:
    """Return whether the model's network predicts state values for a separate policy, as in ``TwoTimescaleTD``."""
    return hasattr(model, "predict_value")
