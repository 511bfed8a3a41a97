# Defaults on envs beyond the tuning set, beside the stock classes with and without VecNormalize.
title: Envs beyond the tuning set
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 50
envs:
  FrozenLake-v1: {}
  CliffWalking-v1: {settings: {env_kwargs: {max_episode_steps: 200}}}
grid: {normalize: [false, {norm_obs: false}]}
arms:
  our DQN: {algo: tt_dqn, steps: 3e4}
  SB3's DQN: {algo: dqn, steps: 3e4}
  our QR-DQN: {algo: tt_qrdqn, steps: 3e4}
  SB3's QR-DQN: {algo: qrdqn, steps: 3e4}
  our A2C: {algo: tt_a2c, steps: 6e4, settings: {n_envs: 8}}
  SB3's A2C: {algo: a2c, steps: 6e4, settings: {n_envs: 8}}
  our PPO: {algo: tt_ppo, steps: 65536, settings: {n_envs: 8}}
  SB3's PPO: {algo: ppo, steps: 65536, settings: {n_envs: 8}}
