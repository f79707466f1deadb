# APPO's settings for any env, and for those that it has been tuned on. See ppo.yaml.

default:
  envs: 32

CartPole:
  envs: 32
  workers: 1
  learner: {threads: 1}
  stop: {steps: 1_000_000}
  learn: {lr: [[0, 1.0e-3], [50_000, 2.0e-4]]}

ALE:
  stop: {steps: 10_000_000}
  model: {hidden: [512], activation: relu, shared: true}
  learn: {epochs: 2, lr: 2.5e-4, clip: 0.1, entropy: 0.01, clip_rewards: true, normalize_rewards: false}
