"""Learning from replay."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from purerl.algos.base import OffPolicy
from purerl.core.errors import PurerlError
from purerl.core.trees import tree_index, tree_map
from purerl.envs.source import Outcomes
from purerl.runs.checkpoints import Checkpoints
from purerl.training.learner import Generators, Learner
from purerl.training.replay import Replay
from purerl.training.rollout import Decisions, as_batch


class OffPolicyLearner(Learner):
    """Adds the rollout to each member's replay, and makes the updates that its steps earn."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        algo, lockstep, agent = self.agent.algo, self.lockstep, self.agent
        assert isinstance(algo, OffPolicy)
        if algo.replay_size < 4 * self.slots:
            raise PurerlError(
                f"algo.replay_size must be at least {4 * self.slots} for this many environments."
            )
        self.algo = algo
        self.counted = [algo.warmup_steps] * lockstep.members
        """The steps up to which each member has had its updates."""
        time, sequences = (
            agent.burn_in + agent.sequence_length,
            max(1, algo.batch_size // agent.sequence_length),
        )
        shape = (
            Decisions.empty(agent.spec, time, sequences),
            Outcomes.empty(agent.spec, time, sequences),
        )
        no_steps: Any = np.zeros((time, sequences), bool)
        self.batch = lockstep.mirror(as_batch(*shape)._replace(burn_in=no_steps))
        apart = self.batch.is_apart
        self.replays = [
            Replay(agent.spec, algo.replay_size, self.slots, lockstep.device if apart else None)
            for _ in range(lockstep.members)
        ]
        seats = range(lockstep.members)
        self._arrivals = [tree_index(self.rollout, seat) if apart else None for seat in seats]
        self._batches = [
            tree_index(self.batch.device if apart else self.batch.host, seat) for seat in seats
        ]
        self.noise = lockstep.noise(agent.noise(time, sequences), 1)
        own_buffers = (self.state, self.totals.device, self.numbers.device, self.batch.device)
        self.update = lockstep.kernel(
            "update",
            self._step,
            (*own_buffers, tree_map(lambda n: n[:, 0], self.noise.device)),
            (self.demos,),
        )

    def save(self, seat: int, checkpoints: Checkpoints, prefix: str) -> dict[str, Any]:
        replay = (
            self.replays[seat].save(checkpoints.replay, prefix)
            if self.algo.save_replay
            else {"chunks": []}
        )
        return replay | {"counted": self.counted[seat]}

    def restore(self, seat: int, saved: dict[str, Any], checkpoints: Checkpoints) -> None:
        self.counted[seat] = saved["counted"]
        if saved["chunks"]:
            self.replays[seat].restore(saved, checkpoints)
        else:
            self.counted[seat] += self.algo.warmup_steps * (
                saved["counted"] > self.algo.warmup_steps
            )  # Time to refill.

    def _run_updates(self, generators: Generators, steps: Mapping[int, int]) -> None:
        owed = {}
        for seat in generators:
            self.replays[seat].add(self.collector.rollouts[seat], self._arrivals[seat])
            if steps[seat] > self.counted[seat] and self.replays[seat].can_sample():
                before, after = (
                    int(n * self.algo.updates_per_step) for n in (self.counted[seat], steps[seat])
                )
                owed[seat], self.counted[seat] = after - before, steps[seat]
        for done in range(max(owed.values(), default=0)):
            for seat, count in owed.items():
                if count > done:
                    self.replays[seat].sample(
                        generators[seat], self._batches[seat], self.agent.burn_in
                    )
                    self.noise.draw(seat, generators[seat])
            self.noise.upload()
            with self.pausing([seat for seat in generators if owed.get(seat, 0) <= done]):
                self.update.run()
