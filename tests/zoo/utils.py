import argparse

import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

import sb3_twotimescale
from sb3_twotimescale import zoo
from tests.support import task

CONTINUOUS_ALGOS = ("tt_sac", "tt_td3")


def get_env_id(algo):
    return task(getattr(sb3_twotimescale, zoo.CLASS_NAMES[algo]))


def get_agent_path(algo, experiment_id=1):
    env_id = get_env_id(algo)
    return f"logs/{algo}/{env_id}_{experiment_id}/{env_id}.zip"


def load_agent(algo, experiment_id=1):
    return rl_zoo3.ALGOS[algo].load(get_agent_path(algo, experiment_id))


def make_zoo_model(algo, env_id, log_directory, **manager_kwargs):
    """Build a model with the zoo's ``ExperimentManager``, as a user's script does."""
    zoo.register()
    manager = ExperimentManager(argparse.Namespace(), algo, env_id, str(log_directory), eval_freq=-1, **manager_kwargs)
    model, _ = manager.setup_experiment()
    return model
