"""An agent with made-up experience, for tests of its pure functions."""

import numpy as np
import torch

from purerl.config import Experiment
from purerl.core.actions import uniform_action
from purerl.core.noise import action_noise
from purerl.core.state import Batch
from purerl.core.trees import tree_map
from purerl.envs.task import Task
from tests.tasks import Cue

TIME, SLOTS = 5, 3


def arguments_of(algo, action, seed=0, **settings):
    """The agent; a state, a rollout with an ending and a hole, an update's noise and numbers."""
    env = {"id": Cue, "kwargs": {"action": action}}
    experiment = Experiment.parse({"algo": algo, "env": env} | settings)
    (team,) = Task(experiment.env).teams.values()
    agent, spec, rng = experiment.agent(team.spec), team.spec, np.random.default_rng(seed)

    def drawn(draw):
        draw.fill(array := np.empty(draw.shape, np.float32), rng)
        return torch.from_numpy(array)

    seen = torch.from_numpy(rng.standard_normal((TIME + 1, SLOTS, 3), np.float32))
    ended, hole = torch.zeros(2, TIME, SLOTS, dtype=torch.bool)
    ended[2, 0] = hole[3, 1] = True
    mask = (torch.arange(spec.choices) != 1).expand(TIME, SLOTS, -1) if spec.masked else None
    batch = Batch(
        observation=(seen[:-1],),
        mask=mask,
        start=ended.roll(1, 0),
        action=uniform_action(spec, tree_map(drawn, action_noise(spec, TIME, SLOTS)), mask),
        reward=torch.from_numpy(rng.random((TIME, SLOTS), np.float32)),
        terminated=ended,
        truncated=torch.zeros_like(ended),
        next_observation=(seen[1:],),
        next_mask=mask,
        valid=~hole,
    )
    numbers = {
        k: torch.tensor(v, dtype=torch.float32) for k, v in experiment.numbers_at(0, 0).items()
    }
    noise = tree_map(drawn, agent.noise(TIME, SLOTS))
    return agent, (agent.init(seed, SLOTS), batch, noise, numbers)
