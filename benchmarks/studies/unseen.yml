# More envs beyond the tuning set: five of other people's, and two in raw units.
title: More envs beyond the tuning set
seeds: [2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010]
eval_episodes: 50
envs:
  MinAtarBreakout-v0: {grid: {normalize: [false, true]}}
  Battery-v0: {grid: {normalize: [false, {norm_obs_keys: [charge, price]}]}}
  InvertedDoublePendulum-v5: {grid: {normalize: [false, true]}}
  Reacher-v5: {grid: {normalize: [false, true]}}
  Pusher-v5: {grid: {normalize: [false, true]}}
  OpenPointMaze-v0: {grid: {normalize: [false, true]}}
  Furnace-v0: {grid: {normalize: [false, true]}}
arms:
  our DQN: {algo: tt_dqn, steps: 3e4, envs: &discrete [MinAtarBreakout-v0, Battery-v0]}
  SB3's DQN: {algo: dqn, steps: 3e4, envs: *discrete}
  our QR-DQN: {algo: tt_qrdqn, steps: 3e4, envs: *discrete}
  SB3's QR-DQN: {algo: qrdqn, steps: 3e4, envs: *discrete}
  our SAC:
    algo: tt_sac
    steps: 5000
    envs: &continuous [InvertedDoublePendulum-v5, Reacher-v5, Pusher-v5, OpenPointMaze-v0, Furnace-v0]
  SB3's SAC: {algo: sac, steps: 5000, envs: *continuous}
  our TD3: {algo: tt_td3, steps: 5000, envs: *continuous}
  SB3's TD3: {algo: td3, steps: 5000, envs: *continuous}
  our A2C: {algo: tt_a2c, steps: 6e4, settings: {n_envs: 8}}
  SB3's A2C: {algo: a2c, steps: 6e4, settings: {n_envs: 8}}
  our PPO: {algo: tt_ppo, steps: 65536, settings: {n_envs: 8}}
  SB3's PPO: {algo: ppo, steps: 65536, settings: {n_envs: 8}}
