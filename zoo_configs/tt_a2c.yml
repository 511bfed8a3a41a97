# RL Baselines3 Zoo settings for TwoTimescaleA2C. Whatever an entry leaves out is the class's default.
# A step size can be a power law:  actor_learning_rate: {scale: 1e-3, power: 0.9, offset: 2e4}

default:  # the policy is selected from the observation space
  n_envs: 8
  n_timesteps: 1_000_000

CartPole-v1:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 200_000

Acrobot-v1:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 300_000

MountainCar-v0:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 1_000_000

Pendulum-v1:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 300_000

LunarLander-v3:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 500_000

atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper  # run by make_atari_env
  frame_stack: 4
  n_timesteps: 10_000_000
  n_envs: 32
  n_steps: 5
