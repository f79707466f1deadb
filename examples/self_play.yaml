# One policy plays both sides of tic-tac-toe. It needs: pip install pettingzoo pygame-ce
#
#   asyncrl train --config examples/self_play.yaml --dir runs/tictactoe
#   asyncrl evaluate runs/tictactoe --against random --episodes 200

env: classic/tictactoe-v3
envs: 64
stop: {steps: 300_000}
model: {hidden: [128, 128], activation: relu}
learn:
  unroll: 32
  epochs: 4
  minibatch: 512
  lr: 1.0e-3
  # Without a large bonus it settles on one drawn game, and never learns the other positions.
  entropy: 0.2
