# A W&B sweep over the initial slow and fast step sizes of TwoTimescaleDQN. In this directory, run:
#   wandb sweep sweep.yml       # prints the sweep's id
#   wandb agent SWEEP_ID        # on any number of machines
program: sweep.py
method: bayes
run_cap: 30
metric: {name: eval/mean_reward, goal: maximize}
parameters:
  slow_scale: {distribution: log_uniform_values, min: 0.001, max: 0.2}
  fast_scale: {distribution: log_uniform_values, min: 0.0001, max: 0.01}
  steps: {value: 50000}
