"""Envs implemented as numba functions, which the compiled training loop can step."""

from sb3_twotimescale.compiled.env import CompilableEnv
from sb3_twotimescale.compiled.factory import make_compiled_env
from sb3_twotimescale.compiled.vec_env import CompiledVecEnv, Steps

__all__ = ["CompilableEnv", "CompiledVecEnv", "Steps", "make_compiled_env"]
