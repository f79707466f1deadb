"""Run one workload on SBX, which is Stable-Baselines3 compiled with JAX. Compiling is not timed."""

from functools import partial

import workloads
from sbx import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from workloads import WARM_UP_STEPS, make_env, rate

UPDATES_IN_A_CALL = 64  # It compiles them as one loop, which is its fastest way.


def throughput(work: workloads.Throughput, seed: int) -> float:
    """Its default networks are the workloads', but that it runs the CNN once for each head."""
    kind, policy = (SubprocVecEnv, "CnnPolicy") if work.has_pixels else (DummyVecEnv, "MlpPolicy")
    model = PPO(
        policy,
        kind([partial(make_env, work.env)] * work.envs),
        n_steps=work.unroll,
        n_epochs=work.epochs,
        batch_size=work.minibatch,
        seed=seed,
    )
    learn = partial(model.learn, work.batch, reset_num_timesteps=False)
    return rate(lambda: learn().num_timesteps, work.warm_up)


def updates(work: workloads.Updates, seed: int) -> float:
    steps = UPDATES_IN_A_CALL * work.steps_per_update
    model = {"dqn": DQN, "sac": SAC}[work.algo](
        "MlpPolicy",
        DummyVecEnv([partial(make_env, work.env)]),
        policy_kwargs={"net_arch": [256, 256]},
        batch_size=work.batch,
        train_freq=steps,
        gradient_steps=UPDATES_IN_A_CALL,
        learning_starts=WARM_UP_STEPS,
        seed=seed,
    )
    model.learn(WARM_UP_STEPS)
    learn = partial(model.learn, 2 * steps, reset_num_timesteps=False)
    return rate(lambda: learn().num_timesteps / work.steps_per_update, 2)


if __name__ == "__main__":
    workloads.drive(throughput, updates, solve=None)
