# α × β heat maps around the defaults: only the first step of each power law varies.
title: Step sizes on CartPole
seeds: 10
settings: {compiled: true}
envs: CartPole-v1
eval_episodes: 10
arms:
  DQN:
    algo: tt_dqn
    steps: 3e4
    grid: {tau.scale: [1e-4, 1e-3, 1e-2, 0.3], learning_rate.scale: [1e-5, 1e-4, 1e-3, 1e-2]}
  A2C:
    algo: tt_a2c
    steps: 1e5
    settings: {n_envs: 8}
    grid: {actor_learning_rate.scale: [1e-5, 1e-4, 1e-3, 1e-2], learning_rate.scale: [2e-5, 2e-4, 2e-3, 2e-2]}
