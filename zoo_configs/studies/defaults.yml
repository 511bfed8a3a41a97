# Our defaults on Gymnasium's envs. stock.yml has the rivals.
title: The defaults
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 50
envs: [CartPole-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3, Taxi-v4, Pendulum-v1]
arms:
  DQN:
    algo: tt_dqn
    envs:
      CartPole-v1: {steps: 5e4, eval_every: 10000}
      Acrobot-v1: {steps: 1e5, eval_every: 10000}
      MountainCar-v0: {steps: 6e4, eval_every: 10000}
      LunarLander-v3: {steps: 1e5, eval_every: 20000}
      Taxi-v4: {steps: 2e5}
  QR-DQN:
    algo: tt_qrdqn
    envs:
      CartPole-v1: {steps: 5e4}
      Acrobot-v1: {steps: 1e5}
      MountainCar-v0: {steps: 6e4}
      LunarLander-v3: {steps: 1e5}
      Taxi-v4: {steps: 2e5}
  PPO:
    algo: tt_ppo
    settings: {n_envs: 8}
    envs:
      CartPole-v1: {steps: 1e5}
      Acrobot-v1: {steps: 2e5}
      MountainCar-v0: {steps: 2e5}
      LunarLander-v3: {steps: 3e5}
      Pendulum-v1: {steps: 2e5}
  A2C:
    algo: tt_a2c
    settings: {n_envs: 8}
    envs:
      CartPole-v1: {steps: 2e5}
      Acrobot-v1: {steps: 3e5}
      LunarLander-v3: {steps: 5e5}
      Pendulum-v1: {steps: 3e5}
