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
  workers: 1
  stop: {steps: 100_000}
  learn: &annealed
    batch: 128
    lr: [[0, 1.5e-3], [100_000, 3.0e-5]]
    epsilon: [[1000, 1.0], [12_000, 0.05], [100_000, 0.01]]
    target_every: 100
  replay: {capacity: 30_000}
  # With raw cosines, swinging higher looks promising long before the goal has been seen.
  model: {hidden: [128, 128], normalize_observations: false}
LunarLander:
  workers: 1
  stop: {steps: 100_000}
  model: {hidden: [128, 128]}
  # With a shorter horizon or 3-step returns, some seeds hover for good, and never learn to land.
  learn: {<<: *annealed, gamma: 0.995, n_step: 5}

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
