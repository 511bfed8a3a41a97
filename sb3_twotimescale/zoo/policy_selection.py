"""Select the policy for a config that does not specify one."""

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_twotimescale.core.construction import has_images


def select_policy_name(observation_space: spaces.Space) -> str:
    """Return the SB3 policy name for ``observation_space``. An image too small for ``NatureCNN`` gets an MLP."""
    if isinstance(observation_space, spaces.Dict):
        return "MultiInputPolicy"
    if is_image_space(observation_space) and has_images(observation_space):
        return "CnnPolicy"
    return "MlpPolicy"
