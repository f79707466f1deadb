"""Episodes on request: samplers, pools of them, and evaluation.

All three act for supervised envs in their caller's task, with no learner, replay or grants. They
share one loop, `streams.Streams.fill`, and differ in the quota that tells it which envs are to step
and when to stop. `opening.start_envs` starts the envs for each of them.
"""
