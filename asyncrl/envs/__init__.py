"""Build users' envs, step them, and keep what they do wrong from spreading.

- Building: `recipe` says how, and `instance` holds one built env. `wrappers`, `masks`, `joint`,
  `awaited` and `watch` put layers around it. `module_state` and `copies` see that copies are alike
  and separate.
- Stepping: a worker holds one `group` of envs, which is `sync` or `native`. Results pass through
  `validation` into `columns`, from which rows are taken.
- Deadlines: `calls` shows each call into an env on the `heartbeat`, which the watchdog reads.
"""
