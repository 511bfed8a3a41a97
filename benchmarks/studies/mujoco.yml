# The defaults of SAC and TD3 on MuJoCo.
title: MuJoCo
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
envs: [Hopper-v5, HalfCheetah-v5]
steps: 3e5
arms:
  SAC: {algo: tt_sac}
  TD3: {algo: tt_td3}
