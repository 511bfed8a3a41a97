"""One trial of the W&B sweep in sweep.yml. The sweep's agent runs this script with the sampled hyperparameters."""

import wandb
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_twotimescale import PowerLaw, TwoTimescaleDQN, WandbCallback

with wandb.init() as run:
    model = TwoTimescaleDQN(
        "MlpPolicy",
        "CartPole-v1",
        tau=PowerLaw(run.config["slow_scale"], power=0.9, offset=2e4),
        learning_rate=PowerLaw(run.config["fast_scale"], power=0.6, offset=2e4),
    )
    model.learn(run.config["steps"], callback=WandbCallback())  # logs to the active run
    mean_reward, _ = evaluate_policy(model, make_vec_env("CartPole-v1"))
    run.log({"eval/mean_reward": mean_reward, "global_step": model.num_timesteps})
