# TD3's settings for any env, and a budget for one. See ppo.yaml.
default:
  envs: 4
  model: {hidden: [256, 256], activation: relu}
Pendulum:
  stop: {steps: 25_000}
