"""A run's evaluations: its latest score, and its best policy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from purerl.config import Eval
from purerl.core.errors import PurerlError
from purerl.core.trees import tree_map
from purerl.runs.checkpoints import Checkpoints, fill_from
from purerl.runs.files import DamagedFileError, read_file, write_file
from purerl.trainer.policy import Policy, policy_part
from purerl.training.evaluation import Evaluation
from purerl.training.member import Member

CUT_OFF = (
    "Some evaluation episodes had not ended at eval.max_steps and were cut off, so their scores "
    "are partial. Raise eval.max_steps, or give the environment a time limit."
)


class Score(NamedTuple):
    env_steps: int
    mean: float
    cut_off: int = 0
    """How many of its episodes were."""


class Scores:
    """Scores are saved with the settings that they were taken by, and compared only under those."""

    def __init__(
        self, settings: Eval, checkpoints: Checkpoints, note: Callable[[str], None]
    ) -> None:
        self.checkpoints, self.note = checkpoints, note
        self.method = settings.model_dump(exclude={"every"})
        self.latest: Score | None = None
        self.best: Score | None = None
        self._best_is_stale = False

    def at(self, env_steps: int) -> Score | None:
        return self.latest if self.latest and self.latest.env_steps == env_steps else None

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated": self.latest and tuple(self.latest), "eval": self.method}

    def restore(self, saved: dict[str, Any]) -> None:
        if not self.method["episodes"]:  # No new score will be set beside the old.
            self.method = saved.get("eval", {})
        if saved["evaluated"] and saved.get("eval", {}) == self.method:
            self.latest = Score(*saved["evaluated"])
        if self.checkpoints.best.is_file():
            try:
                best = read_file(self.checkpoints.best)
            except DamagedFileError as error:
                return self.note(f"{error} The best policy is chosen anew from here on.")
            self.best = Score(best["env_steps"], best["eval_return"], best.get("cut_off", 0))
            self._best_is_stale = best.get("eval") != self.method
        return None

    def evaluate(self, member: Member) -> dict[str, float]:
        """Score the member's policy, keep it if it is the best, and return the metrics."""
        member.require_finite_weights()
        if self._best_is_stale:
            self._score_best_again(member)
        results = {team: member.evaluate(team, member.policy(team)) for team in member.learners}
        self.latest = score = self._score(member.env_steps, results)
        if self.best is None or score.mean >= self.best.mean:
            self._keep(member.policies_as_data(), score)
        return {
            "eval/return": score.mean,
            "eval/return_std": float(np.std([x for own in results.values() for x in own.returns])),
            "eval/cut_off": score.cut_off,
        } | {
            f"{team}/eval/return": float(np.mean(own.returns))
            for team, own in results.items()
            if len(results) > 1
        }

    def _score_best_again(self, member: Member) -> None:
        saved, results = read_file(self.checkpoints.best), {}
        for team, agent in member.plan.agents.items():
            state = tree_map(lambda leaf: leaf.clone(), policy_part(member.state(team)))
            fill_from(state, saved["teams"][team]["state"], self.checkpoints.best)
            results[team] = member.evaluate(team, Policy(agent, state, saved["numbers"]))
        self._keep(saved, self._score(saved["env_steps"], results))

    def _score(self, env_steps: int, results: dict[str, Evaluation]) -> Score:
        mean = float(np.mean([value for own in results.values() for value in own.returns]))
        if not np.isfinite(mean):
            raise PurerlError(
                "The environment returned a NaN or infinite reward in the evaluation at step "
                f"{env_steps}."
            )
        if cut_off := sum(own.cut_off for own in results.values()):
            self.note(CUT_OFF)
        return Score(env_steps, mean, cut_off)

    def _keep(self, policies: dict[str, Any], score: Score) -> None:
        figures = {"eval_return": score.mean, "cut_off": score.cut_off, "eval": self.method}
        write_file(self.checkpoints.best, policies | figures)
        self.best, self._best_is_stale = score, False
