# The sweep of figure2.yml on envs that take seconds: α = 1e-4, four constant β, 32 envs, 20 steps a batch.
# Algorithm 3 as specified has plain SGD. The second arm has the optimiser and the clipping of SB3's A2C.
title: Figure 2's sweep of the critic's step, on classic control
seeds: 10
band: half_std
envs:
  CartPole-v1: {steps: 1e6}
  Acrobot-v1: {steps: 5e5}
settings: {preset: paper, compiled: true, n_envs: 32, n_steps: 20, actor_learning_rate: 1e-4, gae_lambda: 1}
grid: {learning_rate: [1e-7, 2e-7, 5e-4, 1e-3]}
arms:
  SGD: {algo: tt_a2c}
  RMSprop:
    algo: tt_a2c
    settings:
      max_grad_norm: 0.5
      policy_kwargs: {optimizer_class: RMSprop, optimizer_kwargs: {eps: 1e-5}}
