# DDPG's settings for any env, and for those that it has been tuned on. See ppo.yaml.
default:
  envs: 4
  model: {hidden: [256, 256], activation: relu}
Pendulum:
  envs: 1
  workers: 1
  learner: {threads: 1}
  stop: {steps: 25_000}
  model: {hidden: [128, 128]}
  learn: {lr: 1.0e-3, gamma: 0.98, batch: 128, train_ratio: 128}
