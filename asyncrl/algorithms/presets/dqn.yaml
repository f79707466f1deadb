# DQN's settings for any env, and for those that it has been tuned on. See ppo.yaml.
default:
  envs: 4
  model: {hidden: [256, 256], activation: relu}
  learn: {unroll: 32, ahead: 64}  # Its updates are so quick that messages would slow them.
CartPole:
  workers: 1
  stop: {steps: 150_000}
  model: {hidden: [128, 128]}
  learn: {train_ratio: 16, target_every: 100, epsilon: [[1000, 1.0], [10_000, 0.01]]}
Acrobot:
  stop: {steps: 100_000}
LunarLander:
  stop: {steps: 100_000}

ALE:
  stop: {steps: 10_000_000}
  model: {hidden: [512]}
  learn:
    batch: 32
    train_ratio: 8
    warmup: 80_000
    lr: 1.0e-4
    target_every: 2000
    epsilon: [[80_000, 1.0], [1_000_000, 0.01]]
    clip_rewards: true
    normalize_rewards: false
    huber: 1
    max_grad_norm: 10
