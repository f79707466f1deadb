"""Run one workload on RLtools, with MKL. It compiles C++ as it starts, which is not timed.

It has only continuous actions, and only PPO, SAC and TD3.
"""

import os
from functools import partial
from itertools import count

import rltools
import workloads
from gymnasium.wrappers import RescaleAction
from workloads import WARM_UP_STEPS, WARM_UP_UPDATES, make_env, rate


def throughput(work: workloads.Throughput, seed: int, threads: int) -> float:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    module = rltools.PPO(
        partial(_unit_env, work.env),
        enable_evaluation=False,
        N_ENVIRONMENTS=work.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=work.unroll,
        N_EPOCHS=work.epochs,
        BATCH_SIZE=work.minibatch,
        ACTOR_ACTIVATION_FUNCTION="TANH",
        CRITIC_ACTIVATION_FUNCTION="TANH",
        TOTAL_STEP_LIMIT=10**8,
    )
    return work.batch * _calls_a_second(module.State(seed), work.warm_up)


def updates(work: workloads.Updates, seed: int, threads: int) -> float:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    module = rltools.SAC(
        partial(_unit_env, work.env),
        enable_evaluation=False,
        ACTOR_BATCH_SIZE=work.batch,
        CRITIC_BATCH_SIZE=work.batch,
        ACTOR_HIDDEN_DIM=256,
        CRITIC_HIDDEN_DIM=256,
        N_WARMUP_STEPS=WARM_UP_STEPS,
        STEP_LIMIT=100_000,
    )
    return _calls_a_second(module.State(seed), WARM_UP_STEPS + WARM_UP_UPDATES)


def _unit_env(name: str):
    """It takes only actions from -1 to 1."""
    env = make_env(name)
    return env if (env.action_space.high == 1).all() else RescaleAction(env, -1, 1)


def _calls_a_second(state, warm_up: int) -> float:
    calls = count(1)

    def advance() -> int:
        state.step()
        return next(calls)

    return rate(advance, warm_up)


if __name__ == "__main__":
    workloads.drive(throughput, updates, solve=None)
