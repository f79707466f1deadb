# Connect four, against a pool of past versions. It needs: pip install pettingzoo pygame-ce
#
#   asyncrl train --config examples/connect_four.yaml --dir runs/connect-four
#   asyncrl evaluate runs/connect-four --against examples/connect_four.py:Depth4 --episodes 200

env: classic/connect_four-v3
envs: 256
stop: {seconds: 1800}
self_play: {pool: 8, every: 50_000}
model: {hidden: [128], activation: relu, shared: true}
learn:
  unroll: 32
  epochs: 2
  minibatch: 512
  lr: 1.0e-3
  entropy: 0.02
