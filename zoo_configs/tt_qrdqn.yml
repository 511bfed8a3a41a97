# RL Baselines3 Zoo settings for TwoTimescaleQRDQN. Whatever an entry leaves out is the class's default.
# A step size can be a power law:  tau: {scale: 2e-2, power: 0.9, offset: 2e4}

default:  # the policy is selected from the observation space
  n_timesteps: 200_000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 50_000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 100_000

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 120_000

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 100_000

atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper  # run by make_atari_env
  frame_stack: 4
  n_timesteps: 10_000_000
