"""Lengthen a corridor whenever the agent has mastered it, and keep the metrics in a CSV file.

Random steps would hardly ever reach the end of the last corridor, but they do that of the first.
"""

import asyncio
import csv

import gymnasium

import asyncrl

LENGTHS = 4, 8, 16, 32


class Corridor(gymnasium.Env):
    """Each cell has a sign that points to one of two doors. The wrong one ends the episode."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)
    length = LENGTHS[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.sign = self.length, self.np_random.integers(2)
        return self.sign, {}

    def step(self, action):
        self.left, is_right = self.left - 1, action == self.sign
        self.sign = self.np_random.integers(2)
        return self.sign, float(is_right and not self.left), not (is_right and self.left), False, {}


class Spreadsheet:
    """A sink is built from the run's folder, and is given each row of metrics."""

    def __init__(self, folder):
        self.file = (folder / "progress.csv").open("w", newline="")
        columns = "seconds", "env_steps", "episode_return", "episode_length"
        self.writer = csv.DictWriter(self.file, columns, extrasaction="ignore")
        self.writer.writeheader()

    def write(self, values):
        self.writer.writerow(values)

    def close(self):
        self.file.close()


async def main():
    lengths = list(LENGTHS)
    settings = {"sinks": [Spreadsheet], "every": {"log": 0.2}, "stop": {"steps": 1_000_000}}
    async with asyncrl.open_run(env=Corridor, learn={"unroll": 32}, **settings) as run:
        async for row in run:
            # The length shows that the window holds no episodes of an earlier corridor.
            if (row["episode_length"] or 0) >= 0.9 * lengths[0] and row["episode_return"] >= 0.9:
                print(f"mastered {lengths.pop(0)} cells after {row['env_steps']:,} steps")
                if not lengths:
                    break
                await run.set_attr("length", lengths[0])
    print("the metrics are in", run.dir / "progress.csv")


if __name__ == "__main__":
    asyncio.run(main())
