# XQC's settings for any env. See ppo.yaml.
default:
  envs: 4
  model: {hidden: [256, 256], activation: relu}
