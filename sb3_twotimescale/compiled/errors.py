"""Convert a negative status of the stepping kernel to an exception that names its cause."""

import numpy as np

from sb3_twotimescale.checks import DivergenceError
from sb3_twotimescale.compiled import kernels
from sb3_twotimescale.compiled.env import CompilableEnv

DEBUG_HINT = "For a traceback, run the `CompilableEnv` directly, without compilation."


def make_status_error(status: int, batch: kernels.Batch, states: np.ndarray, env: CompilableEnv) -> Exception:
    if status == kernels.STATUS_NOT_RESET:
        return RuntimeError("Call `reset` before the env's first step, and after a step that failed")
    if status == kernels.STATUS_LOG_OVERFLOW:
        return RuntimeError(f"The episode log is full (LOG_SIZE={kernels.LOG_SIZE}). Call `pop_episodes` before a step")

    index = batch.counters[kernels.ENV_INDEX]
    function_name = kernels.FUNCTION_NAMES[batch.counters[kernels.FUNCTION_ID]]
    if status == kernels.STATUS_INVALID_ACTION:
        return ValueError(f"Env {index} received the action {batch.actions[index]}, which is not in {env.action_space}")

    context = f"Its state is {states[index]}, and its last action was {batch.actions[index]}."
    if status == kernels.STATUS_INVALID_REWARD:
        reward = batch.outcomes[index, 0]
        return DivergenceError(f"Env {index} returned the reward {reward}, which is not finite in float32. {context}")
    if status == kernels.STATUS_INVALID_OBSERVATION:
        prefix = f"After `{function_name}`, env {index} has the observation {batch.observations[index]}"
        if np.isfinite(batch.observations[index]).all():
            return ValueError(f"{prefix}, which is not in {env.observation_space}. {context}")
        return DivergenceError(f"{prefix}, which is not finite. {context}")

    prefix = f"`{function_name}` of env {index}"
    try:
        kernels.raise_caught_exception(batch.counters)
    except IndexError as error:
        return IndexError(f"{prefix} used an out-of-bounds index ({error}). {context} {DEBUG_HINT}")
    except Exception as error:
        wrapped_error = RuntimeError(f"{prefix} raised {error!r}. {context} {DEBUG_HINT}")
        wrapped_error.__cause__ = error
        return wrapped_error
    return RuntimeError(f"{prefix} raised an exception. {context} {DEBUG_HINT}")
