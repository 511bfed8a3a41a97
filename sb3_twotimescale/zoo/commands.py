"""Run the zoo's scripts in the current process, where the ``tt_`` algorithms are registered."""

import runpy
import sys
from contextlib import nullcontext
from importlib import import_module
from traceback import extract_tb

from sb3_twotimescale.zoo import register


def run_command(command: str, arguments: list[str]) -> None:
    """Run the zoo's ``train``, ``enjoy`` or ``record-video`` with the command-line ``arguments``."""
    register()
    from sb3_twotimescale.zoo import atari_envs, masks  # after `register`, which reports a missing rl_zoo3

    if command != "train":
        # This is the default directory of `train`. With its own default, the zoo would try to download an agent.
        arguments = ["--folder", "logs", *arguments]
    original_argv = sys.argv
    sys.argv = [f"sb3-twotimescale {command}", *arguments]
    atari_envs.is_cli_running = True
    try:
        with nullcontext() if command == "train" else masks.enable_action_masks():
            if command == "record-video":
                runpy.run_module("rl_zoo3.record_video", run_name="__main__")
            else:
                entry_point = getattr(import_module(f"rl_zoo3.{command}"), command)
                entry_point()
    except AssertionError as error:  # the zoo uses assertions to report a missing file or directory
        if not str(error):
            raise
        raise ValueError(str(error)) from error
    except (NameError, SyntaxError) as error:
        filename = error.filename if isinstance(error, SyntaxError) else extract_tb(error.__traceback__)[-1].filename
        if filename != "<string>":  # not raised by the zoo's `eval`
            raise
        raise ValueError(
            f"The zoo evaluates values as Python: {error}. Quote strings, as in -params \"loss:'mse'\"."
        ) from error
    finally:
        sys.argv = original_argv
        atari_envs.is_cli_running = False
