# Figure 2 of the bilevel paper: Algorithm 3 on Atari with α = 1e-4 and four constant β. It takes hours of GPU time.
# Each side has its own trunk, or β would not govern the critic. The paper's agents are asynchronous; ours step together.
title: Figure 2, the critic's step on Atari
seeds: 3
band: half_std
steps: 1e7
eval_deterministic: false
eval_episodes: 5
envs: [PongNoFrameskip-v4, BreakoutNoFrameskip-v4]
arms:
  A2C:
    algo: tt_a2c
    settings:
      n_envs: 32
      n_steps: 20
      actor_learning_rate: 1e-4
      policy_kwargs: {share_features_extractor: false}
    grid: {learning_rate: [1e-7, 2e-7, 5e-4, 1e-3]}
