# The defaults of PPO on MuJoCo.
title: Hopper
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
envs: {Hopper-v5: {steps: 1e6}}
arms:
  PPO: {algo: tt_ppo, settings: {n_envs: 8}}
