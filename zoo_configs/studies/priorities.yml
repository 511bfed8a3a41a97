# Prioritised replay beside uniform replay, at the steps of defaults.yml.
title: Prioritised replay
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 50
envs: {Acrobot-v1: {steps: 1e5}, MountainCar-v0: {steps: 6e4}, LunarLander-v3: {steps: 1e5}}
arms:
  DQN: {algo: tt_dqn, grid: {prioritized_replay: [false, true]}}
