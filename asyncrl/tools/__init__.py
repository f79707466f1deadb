"""What people do around runs: check an env, watch one, evaluate a policy, and plot the results.

- `asyncrl check`: `check` starts a process for the `trial`, which plays the env and collects
  `problems`. A native vector env has a `vector_trial`. From the findings, `advice` suggests
  algorithms and settings, and `check_report` puts it all into words.
- `watch` keeps the statistics of an env in a loop of the user's own.
- `evaluate` plays a checkpoint.
- `plot` draws learning curves, and `compare` sets experiments side by side.
"""
