# The rivals of defaults.yml: stock SB3 with its own defaults, and with the zoo's settings for each env.
title: Stock SB3
seeds: [100, 101, 102]
envs: [CartPole-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3, Pendulum-v1]
arms:
  zoo DQN:
    algo: dqn
    zoo: true
    eval_every: 10000
    envs: &dqn
      CartPole-v1: {steps: 5e4}
      Acrobot-v1: {steps: 1e5}
      MountainCar-v0: {steps: 1.2e5}
      LunarLander-v3: {steps: 1e5}
  zoo A2C:
    algo: a2c
    zoo: true
    eval_every: 50000
    envs: &a2c
      CartPole-v1: {steps: 2e5}
      Acrobot-v1: {steps: 3e5}
      MountainCar-v0: {steps: 1e6}
      LunarLander-v3: {steps: 5e5}
      Pendulum-v1: {steps: 1e6}
  default DQN: {algo: dqn, envs: *dqn}
  default A2C: {algo: a2c, settings: {n_envs: 8}, envs: *a2c}
