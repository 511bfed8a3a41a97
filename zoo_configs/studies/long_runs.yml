# The defaults at ten times the steps of defaults.yml.
title: Ten times the steps
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 100
envs: [CartPole-v1, Acrobot-v1, MountainCar-v0, Pendulum-v1]
settings: {compiled: true}
arms:
  DQN:
    algo: tt_dqn
    envs: {CartPole-v1: {steps: 5e5}, Acrobot-v1: {steps: 1e6}, MountainCar-v0: {steps: 6e5}}
  PPO:
    algo: tt_ppo
    steps: 2e6
    settings: {n_envs: 8}
    envs: {CartPole-v1: {steps: 1e6}, Acrobot-v1: {}, MountainCar-v0: {}, Pendulum-v1: {}}
  A2C:
    algo: tt_a2c
    steps: 3e6
    settings: {n_envs: 8}
    envs: {CartPole-v1: {steps: 2e6}, Acrobot-v1: {}, Pendulum-v1: {}}
