# The defaults on the envs that don't come with Gymnasium.
title: The defaults on other envs
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 50
envs: [Warehouse-v0, FlatMiniGrid-v0, MaskedTaxi-v0]
arms:
  DQN: {algo: tt_dqn, envs: &short {Warehouse-v0: {steps: 3e4}, FlatMiniGrid-v0: {steps: 2e4}}}
  QR-DQN: {algo: tt_qrdqn, envs: *short}
  PPO: {algo: tt_ppo, settings: {n_envs: 8}, envs: {Warehouse-v0: {steps: 6e4}, FlatMiniGrid-v0: {steps: 3e4}}}
  A2C: {algo: tt_a2c, settings: {n_envs: 8}, envs: {Warehouse-v0: {steps: 1e5}, FlatMiniGrid-v0: {steps: 1e5}}}
  masked DQN: {algo: tt_dqn, settings: {use_masking: true}, envs: {MaskedTaxi-v0: {steps: 5e4}}}
