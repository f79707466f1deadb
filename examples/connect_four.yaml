# Connect four, against a pool of past versions. It needs: pip install pettingzoo pygame-ce
#
#   asyncrl train --config examples/connect_four.yaml --dir runs/connect-four
#   asyncrl evaluate runs/connect-four --against examples/connect_four.py:Depth4 --episodes 200

env: classic/connect_four-v3
envs: 256
stop: {steps: 5_000_000}
self_play: {pool: 8, every: 100_000, current: 0.5}
model: {hidden: [128], activation: relu, shared: true}
learn:
  unroll: 16
  epochs: 2
  lr: 2.0e-3
  entropy: 0.12  # Varied games teach it to block threats that a strong player would never make.
  # A short horizon makes it pay to win sooner, and to block even in a game that is lost.
  gamma: 0.92
  gae_lambda: 0.8
  normalize_rewards: false  # They are -1, 0 or 1 already.
