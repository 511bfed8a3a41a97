# CartPole with other units, offsets and declared bounds. Returns are in each env's own unit of reward.
title: Other units
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 10
envs: [HugeCartPole-v0, TinyCartPole-v0, MixedCartPole-v0]
arms:
  DQN: {algo: tt_dqn, steps: 5e4}
  PPO: {algo: tt_ppo, steps: 1e5, settings: {n_envs: 8}}
  A2C: {algo: tt_a2c, steps: 2e5, settings: {n_envs: 8}}
