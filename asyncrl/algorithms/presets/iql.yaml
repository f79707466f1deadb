# IQL's settings for any env. See ppo.yaml.
default:
  envs: 1
  stop: {updates: 50_000}
  model: {hidden: [256, 256], activation: relu}
