MineGrid6x6-v0:
  policy: MlpPolicy
  n_timesteps: 100000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 300000
  learning_rate: lin_0.002
