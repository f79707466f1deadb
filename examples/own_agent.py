"""A whole agent in NumPy: tabular Q-learning from prioritised replay.

asyncrl gives it parallel envs that restart, replay, evaluation, reports and checkpoints.
"""

import asyncio

import numpy as np

import asyncrl
from asyncrl.algorithms.settings import TransitionSettings
from asyncrl.data import Decision


class QTable:
    """One class is both halves. A copy of it learns, and other copies act."""

    class Settings(TransitionSettings):  # So `learn` is given transitions.
        lr: float = 0.5
        epsilon: float = 0.2

    def __init__(self, spec):
        self.settings = self.Settings(**spec.learn)
        self.rng = np.random.default_rng(spec.seed)
        self.q = np.zeros((spec.observation_space.n, spec.action_space.n))

    def initial_state(self, count):
        return ()  # It has no memory.

    def act(self, rows, state, explore):
        greedy = self.q[rows.observation].argmax(1)
        strays = explore & (self.rng.random(len(greedy)) < self.settings.epsilon)
        random = self.rng.integers(self.q.shape[1], size=len(greedy))
        return Decision(np.where(strays, random, greedy))

    def set_weights(self, weights):
        self.q = weights["q"]

    def learn(self, batch):
        taken = batch.observation, batch.action
        error = (
            batch.reward + batch.discount * self.q[batch.next_observation].max(1) - self.q[taken]
        )
        self.q[taken] += self.settings.lr * error
        yield {"loss": np.mean(error**2), "priorities": np.abs(error)}

    def report(self, batch):
        values = self.q.max(1)
        return {"value": values[batch.observation].mean(), "map": values.reshape(4, 12)}

    def weights(self):
        return {"q": self.q.copy()}

    def save(self):
        return self.weights()

    def load(self, state):
        self.q = state["q"]


async def main():
    result = await asyncrl.train(
        env="CliffWalking",
        wrappers=[{"TimeLimit": {"max_episode_steps": 100}}],
        algo=QTable,
        envs=4,
        eval_envs=1,
        learn={"train_ratio": 8, "batch": 64},
        replay={"selector": "prioritized", "capacity": 50_000},
        every={"report": 0.5},
        stop={"eval/episode_return": -13, "steps": 200_000},
    )
    scores = await asyncrl.evaluate(result.checkpoint, algo=QTable)
    print(f"mean return: {scores.mean_return:.1f}, after {result.metrics['env_steps']} steps")


if __name__ == "__main__":
    asyncio.run(main())
