"""Train TwoTimescaleDQN on CartPole with its defaults, evaluate it, and plot its learning curve."""

import tempfile
import time

import numpy as np
from matplotlib.figure import Figure

from sb3_twotimescale import EvalCallback, TwoTimescaleDQN, evaluate_policy, make_compiled_env

print("The first run compiles the kernels, which takes a few seconds.")
with tempfile.TemporaryDirectory() as log_directory:
    eval_env = make_compiled_env("CartPole-v1", seed=1)
    eval_callback = EvalCallback(eval_env, eval_freq=2_500, log_path=log_directory, verbose=0)
    start_time = time.perf_counter()
    model = TwoTimescaleDQN("MlpPolicy", "CartPole-v1", seed=0)
    model.learn(50_000, callback=eval_callback, progress_bar=True)
    print(f"Trained for 50,000 steps in {time.perf_counter() - start_time:.1f} s on the {model.engine_name} engine.")

mean_reward, std_reward = evaluate_policy(model, make_compiled_env("CartPole-v1", seed=2), n_eval_episodes=20)
print(f"Evaluation return over 20 episodes: {mean_reward:.1f} ± {std_reward:.1f} (the maximum is 500)")

figure = Figure(figsize=(6, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(eval_callback.evaluations_timesteps, np.mean(eval_callback.evaluations_results, axis=1), ".-")
axes.set(title="TwoTimescaleDQN on CartPole-v1", xlabel="env steps", ylabel="return of the greedy policy")
figure.savefig("learning_curve.png", dpi=150)
print("Wrote learning_curve.png")
