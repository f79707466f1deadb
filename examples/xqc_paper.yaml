# XQC at its paper's size. An update takes many times the computing of the default one, so use a GPU:
#   asyncrl train --config examples/xqc_paper.yaml --env HalfCheetah-v5 --set device=auto
algo: xqc
envs: 1
stop: {steps: 1_000_000}
model: {hidden: [256, 256, 256, 256]}
learn:
  critic_hidden: [512, 512, 512, 512]
  batch: 256
  train_ratio: 512  # Two updates a step.
  policy_delay: 3
  n_step: 1
  tau: 0.005
  warmup: 5000
  lr: [[0, 3.0e-4], [1_000_000, 3.0e-5]]
