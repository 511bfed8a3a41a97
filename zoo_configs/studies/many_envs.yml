# The defaults with 1 and 64 envs, at the steps of defaults.yml.
title: One env and many
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 100
envs: [CartPole-v1, Acrobot-v1, MountainCar-v0, Pendulum-v1]
settings: {compiled: true}
arms:
  DQN:
    algo: tt_dqn
    grid: {n_envs: [8, 64]}
    envs: {CartPole-v1: {steps: 5e4}, Acrobot-v1: {steps: 1e5}, MountainCar-v0: {steps: 6e4}}
  PPO:
    algo: tt_ppo
    steps: 2e5
    grid: {n_envs: [1, 64]}
    envs: {CartPole-v1: {steps: 1e5}, Acrobot-v1: {}, MountainCar-v0: {}, Pendulum-v1: {}}
  A2C:
    algo: tt_a2c
    steps: 3e5
    grid: {n_envs: [1, 64]}
    envs: {CartPole-v1: {steps: 2e5}, Acrobot-v1: {}, Pendulum-v1: {}}
