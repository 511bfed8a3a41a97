# RL Baselines3 Zoo settings for TwoTimescaleSAC. Whatever an entry leaves out is the class's default.
# A step size can be a power law:  actor_learning_rate: {scale: 1e-3, power: 0.9, offset: 2e4}

default:  # the policy is selected from the observation space
  n_timesteps: 1_000_000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20_000

MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 50_000

LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 250_000
