"""Many runs from one command: several seeds of one experiment, or a search over its settings.

- `runner` trains runs side by side, each in a process with its own share of the CPUs. Those are
  started on this host by `processes`, or on a Ray cluster by `ray_processes`.
- `seeds` is `asyncrl train --seeds`.
- `sweep` is `asyncrl sweep`. It takes a `plan` from the user's settings, draws values from a
  search `space` with Optuna's `sampler`, and keeps a `record` of its trials.
"""
