# PPO's settings for envs that it has been tuned on, by the env's id without its version,
# or by its namespace. Those for ALE are the paper's, but for `normalize_pictures`.
# `stop` is the budget for a run that is given no stop rule.
CartPole:
  envs: 20
  workers: 1
  stop: {steps: 500_000}
  learn: {unroll: 32, epochs: 8, minibatch: 320, lr: [[0, 3.0e-3], [30_000, 3.0e-4]]}
Pendulum:
  stop: {steps: 100_000}
Acrobot:
  stop: {steps: 1_000_000}
LunarLander:
  envs: 32
  stop: {steps: 1_000_000}
  learn:
    epochs: 8
    minibatch: 512
    gamma: 0.999
    gae_lambda: 0.98
    lr: [[0, 1.5e-3], [1_000_000, 5.0e-5]]
    entropy: [[0, 0.01], [1_000_000, 0]]
Hopper:
  envs: 8
  stop: {steps: 1_000_000}
  # With gamma at 0.995 it often stalls near 1,000, the return for standing still.
  learn: {gae_lambda: 0.99, lr: [[0, 4.0e-4], [1_000_000, 1.0e-5]], entropy: [[0, 0.01], [1_000_000, 0]]}
  model: {log_std: -0.8}
HalfCheetah:
  envs: 32
  stop: {steps: 1_000_000}
  learn: {unroll: 64, minibatch: 512, lr: [[0, 1.0e-3], [1_000_000, 3.0e-5]]}
  model: {log_std: -0.5}

ALE:
  stop: {steps: 10_000_000}
  model: {hidden: [512], activation: relu, shared: true, normalize_pictures: true}
  learn: {epochs: 4, lr: 2.5e-4, clip: 0.1, entropy: 0.01, clip_rewards: true, normalize_rewards: false}
