# Figure 1 of the bilevel paper: Algorithm 1 with β = 1e-3 and four constant α, on SGD as specified and on Adam.
# The paper gives no exploration, replay size or run length. These are SB3's ε-greedy, 50,000, and the steps below.
title: Figure 1, target steps above and below the Q-network's
seeds: 10
band: half_std
window: 20000
settings:
  preset: paper
  compiled: true
  learning_rate: 1e-3
  batch_size: 32
  buffer_size: 50000
  learning_starts: 100
  train_freq: 1
  exploration_fraction: 0.1
envs:
  Acrobot-v1:
    steps: 3e5
    settings: {policy_kwargs: {net_arch: [64]}}
    grid: {tau: [1e-2, 8e-3, 3e-4, 1e-4]}
  MountainCar-v0:
    steps: 5e5
    settings: {policy_kwargs: {net_arch: [64, 64]}}
    grid: {tau: [0.7, 0.5, 5e-4, 1e-4]}
arms:
  SGD: {algo: tt_dqn, settings: {policy_kwargs: {optimizer_class: SGD}}}
  Adam: {algo: tt_dqn, settings: {policy_kwargs: {optimizer_class: Adam}}}
