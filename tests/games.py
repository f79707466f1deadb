"""Envs of many agents, and an agent that checks what it is given of them."""

import anyio
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import asyncrl
from asyncrl.algorithms.settings import OnPolicySettings
from asyncrl.data import Decision
from tests.agents import Weightless, check


class Wages:
    """Agents come and go at random. Each action's number is paid back, in halves, in due course.

    An agent observes its env, its own number, how many rows it has had, and the env's life.
    """

    possible_agents = ("a", "b", "c")

    def __init__(self, fails_every=0):
        self.context = asyncrl.env_context()
        self.rng = np.random.default_rng(self.context.seed)
        self.rows = dict.fromkeys(self.possible_agents, 0)
        self.fails_every, self.steps = fails_every, 0
        self.buffer = np.zeros(4)

    def observation_space(self, agent):
        return spaces.Box(0, 1e9, (4,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(100, start=1)

    def look(self, agent):
        self.rows[agent] += 1
        place = self.possible_agents.index(agent)
        self.buffer[:] = self.context.index, place, self.rows[agent], self.context.restarts
        return self.buffer

    def open(self):
        self.agents, self.late = ["a", "b"], ["c"]

    def tick(self):
        """Return the agents that join now."""
        self.steps += 1
        assert self.steps != self.fails_every, "the market crashed"
        joining = [self.late.pop()] if self.late and self.rng.random() < 0.3 else []
        self.agents += joining
        return joining


class ParallelWages(Wages, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.open()
        return {a: self.look(a).copy() for a in self.agents}, {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.tick()
        leaving = {a: self.rng.random() < 0.15 for a in actions}
        observations = {a: self.look(a).copy() for a in self.agents}
        self.agents = [a for a in self.agents if not leaving.get(a)]
        ends = ({a: gone and (a == "a") == kind for a, gone in leaving.items()} for kind in (1, 0))
        return observations, dict(actions), *ends, {}


class TurnWages(Wages, AECEnv):
    def reset(self, seed=None, options=None):
        self.open()
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations, self.owed = {}, {}, {}
        for agent in self.agents:
            self.add_agent(agent)
        self.agent_selection = "a"

    def add_agent(self, agent):
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def observe(self, agent):
        return self.look(agent)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        for joining in self.tick():
            self.add_agent(joining)
        self._cumulative_rewards[agent], self.owed[agent] = action / 2, action / 2
        leaving = [a for a in self.owed if self.rng.random() < 0.08]
        staying = [a for a in self.agents if a not in leaving] or leaving
        self.agent_selection = str(self.rng.choice(staying))
        for due in {self.agent_selection, *leaving} & self.owed.keys():
            self._cumulative_rewards[due] += self.owed.pop(due)
        for gone in leaving:
            (self.terminations if gone == "a" else self.truncations)[gone] = True
        self._skip_agent_selection = None
        return self._deads_step_first()


class AwaitedWages(TurnWages):
    async def step(self, action):
        await anyio.lowlevel.checkpoint()
        super().step(action)


class Auditor(Weightless):
    """Both halves. It raises unless each step of a `Wages` agent comes whole, once, in order."""

    class Settings(OnPolicySettings):
        unroll: int = 3

    def __init__(self, spec):
        self.due = {}
        self.steps = 0

    def initial_state(self, count):
        return {"seen": np.zeros(count, np.int64)}

    def act(self, rows, state, explore):
        check((state["seen"] == 0) == rows.is_first, "memory is not reset with the agent")
        action = 1 + (rows.observation[:, 1] * 30 + rows.observation[:, 2] % 30).astype(np.int64)
        return Decision(action, {"seen": state["seen"] + 1}, {"seen": state["seen"]})

    def learn(self, batch):
        stepped, (env, agent, row, life) = batch.stepped, np.moveaxis(batch.observation, -1, 0)
        check(3 * env + agent == batch.streams, "a row is in another agent's stream")
        check((batch.reward[1:] == batch.action)[stepped], "a reward went to another action")
        check((np.diff(row, axis=0) == 1)[stepped], "a row is lost or repeated")
        check((np.diff(life, axis=0) == 0)[stepped], "a step crosses a restart")
        check(~(batch.is_last[:-1] & stepped), "a step crosses a reset")
        check(batch.is_terminal == (batch.is_last & (agent == 0)), "a false termination")
        check(~batch.valid | stepped, "an action that led nowhere is trained on")
        check(batch.state["seen"] == batch.extras["seen"][0], "another row's memory")
        for column, t in np.argwhere(stepped.T):
            stream = batch.streams[column], life[t, column]
            check(
                self.due.get(stream, min(row[t, column], 2)) == row[t, column],
                "a step is lost or repeated",
            )
            self.due[stream] = row[t + 1, column] + batch.is_last[t + 1, column]
        self.steps += int(stepped.sum())
        yield {"steps": self.steps}


class Factory(AECEnv):
    """A structured env: a decision is to pick a slot, and then to set a dial to what it held.

    The slots' mask is in `info`.
    """

    possible_agents = (("pick", 0), ("set", 0))

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (3,) if agent[0] == "pick" else (1,))

    def action_space(self, agent):
        return spaces.Discrete(3) if agent[0] == "pick" else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.slots, self.picked = self.rng.uniform(-1, 1, 3), 0
        self.allowed = self.rng.permutation([0, 1, 1])
        self.infos = {("pick", 0): {"action_mask": self.allowed}, ("set", 0): {}}
        self.agent_selection = "pick", 0

    def observe(self, agent):
        return self.slots if agent[0] == "pick" else self.slots[[self.picked]]

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
        elif self.agent_selection[0] == "pick":
            assert self.allowed[action]
            self.picked, self.agent_selection = action, ("set", 0)
        else:
            reward = -abs(action[0] - self.slots[self.picked])
            self._cumulative_rewards = dict.fromkeys(self.agents, reward)
            self.terminations = dict.fromkeys(self.agents, True)


class Bidding(ParallelEnv):
    """One step, in which the higher of two numbers wins. Agent `b` also wins ties, if `biased`."""

    possible_agents = ("a", "b")

    def __init__(self, biased=False, continuous=False):
        self.biased = biased
        self.space = spaces.Box(0, 2, ()) if continuous else spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": 0, "b": 1}, {}

    def step(self, actions):
        lead, self.agents = np.sign(actions["a"] - actions["b"] - self.biased / 2), []
        return {"a": 0, "b": 1}, {"a": lead, "b": -lead}, {"a": True, "b": True}, {}, {}


class Shuffled(Bidding):
    """Each copy lists its agents in its own order, and pays each agent a wage of its own."""

    def __init__(self):
        super().__init__()
        self.last = None  # Not the method that turn-based envs have.
        self.possible_agents = ["a", "b"][:: 1 if asyncrl.env_context().index % 2 else -1]

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"a": 1, "b": 5}, *rest


class Abrupt(Factory):
    """Ends by emptying `agents`, as a parallel env would, and gives its mask only in `observe`."""

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 3])

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        self.infos[agent]["action_mask"] = np.array([0, 1]), np.array([0, 0, 1])
        return super().observe(agent)

    def step(self, action):
        assert action.tolist() == [1, 2]
        self._cumulative_rewards = dict(zip(self.agents, (5, -1), strict=True))
        self.terminations, self.agents = dict.fromkeys(self.agents, True), []


class Unequal(Bidding):
    """Only one of its agents observes text."""

    def observation_space(self, agent):
        text = {"said": spaces.Text(5)} if agent == "a" else {}
        return spaces.Dict(seat=spaces.Discrete(2), **text)

    def reset(self, seed=None, options=None):
        super().reset()
        return {agent: {"seat": 0, "said": "hi"} for agent in self.agents}, None

    def step(self, actions):
        return {}, *super().step(actions)[1:]


class RockPaperScissors(Bidding):
    """Each of its three actions beats one of the others."""

    def step(self, actions):
        lead, self.agents = (actions["a"] - actions["b"] + 1) % 3 - 1, []
        return {"a": 0, "b": 1}, {"a": lead, "b": -lead}, {"a": True, "b": True}, {}, {}


class Signals(ParallelEnv):
    """Two steps. Each agent is paid for repeating its own signal, and both for the weather.

    Only `state` tells the weather.
    """

    possible_agents = ("a", "b")
    state_space = spaces.Dict(weather=spaces.Box(-1, 1, (1,)), step=spaces.Discrete(3))

    def __init__(self, continuous=False):
        self.space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.agents, self.steps, self.weather = ["a", "b"], 0, self.rng.choice([-1.0, 1.0])
        return self.signal(), {}

    def signal(self):
        self.signals = {agent: self.rng.integers(2, size=1).astype("f") for agent in "ab"}
        return self.signals

    def state(self):
        return {"weather": np.float32([self.weather]), "step": self.steps}

    def step(self, actions):
        misses = {agent: abs(np.sum(actions[agent]) - self.signals[agent][0]) for agent in "ab"}
        rewards = {agent: 3 * self.weather - miss for agent, miss in misses.items()}
        self.steps += 1
        self.agents = self.agents if self.steps < 2 else []
        return self.signal(), rewards, dict.fromkeys("ab", not self.agents), {}, {}
