# The defaults of SAC and TD3, at half the steps of the zoo's tuned SAC on the first two envs.
title: Continuous control
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 50
envs:
  Pendulum-v1: {steps: 1e4, eval_episodes: 200}
  LunarLanderContinuous-v3: {steps: 2.5e5}
  MountainCarContinuous-v0: {steps: 5e4}
arms:
  SAC: {algo: tt_sac}
  TD3: {algo: tt_td3}
