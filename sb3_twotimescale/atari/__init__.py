"""Atari games as an SB3 ``VecEnv``, emulated and preprocessed in ale-py's C++ threads."""

from sb3_twotimescale.atari.ids import is_atari
from sb3_twotimescale.atari.vec_env import AtariVecEnv, make_atari_env

__all__ = ["AtariVecEnv", "is_atari", "make_atari_env"]
