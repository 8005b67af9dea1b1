"""Small PettingZoo games."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.tasks import box


class Staggered(ParallelEnv):
    """Agent k plays k + 1 steps, sees its own count, and is paid for choosing 1."""

    def __init__(self):
        self.possible_agents, self.metadata = ["agent_0", "agent_1", "agent_2"], {}

    def observation_space(self, agent):
        return box(1, low=0, high=9)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.count = list(self.possible_agents), 0
        return {agent: np.zeros(1, np.float32) for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.count += 1
        ended = {agent: int(agent[-1]) < self.count for agent in actions}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        seen = {agent: np.full(1, self.count, np.float32) for agent in actions}
        return (
            seen,
            {a: float(actions[a]) for a in actions},
            ended,
            dict.fromkeys(actions, False),
            {},
        )


class Relay(AECEnv):
    """Two players take three turns in all. The last move wins 1 from the other player."""

    def __init__(self):
        self.possible_agents, self.metadata = ["first", "second"], {}

    def observation_space(self, agent):
        return box(1, low=0, high=9)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.full(1, self.moves, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list(self.possible_agents), 0, "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        if self.moves == 3:
            self.rewards, self.terminations = (
                {"first": 1, "second": -1},
                dict.fromkeys(self.agents, True),
            )
        self.agent_selection = self.possible_agents[self.moves % 2]
        return self._accumulate_rewards()


class Quiz(ParallelEnv):
    """Two reds name a digit that they see; one blue pushes towards a sign. The better side wins."""

    def __init__(self):
        self.possible_agents, self.metadata = ["red_0", "red_1", "blue_0"], {}

    def observation_space(self, agent):
        return box(1) if agent == "blue_0" else spaces.Discrete(3)

    def action_space(self, agent):
        return self.observation_space(agent)

    def reset(self, seed=None, options=None):
        generator, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        sign = generator.choice([-1, 1], 1).astype(np.float32)
        self.seen = {"red_0": generator.integers(3), "red_1": generator.integers(3), "blue_0": sign}
        return self.seen, {}

    def step(self, actions):
        red = np.mean([actions[agent] == self.seen[agent] for agent in ("red_0", "red_1")])
        lead = red - float(actions["blue_0"][0] * self.seen["blue_0"][0] > 0)
        self.agents = []
        rewards = {"red_0": lead, "red_1": lead, "blue_0": -lead}
        return self.seen, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}
