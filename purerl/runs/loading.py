"""A policy from a run folder."""

import os
from collections.abc import Mapping
from typing import Any

from purerl.core.errors import PurerlError, suggestion
from purerl.core.spec import Spec
from purerl.runs.checkpoints import Checkpoints, Which, fill_from
from purerl.runs.folder import RunFolder
from purerl.runs.reading import read_experiment
from purerl.trainer.policy import Policy, policy_part


def saved_team(saved: Mapping[str, Any], team: str | None) -> dict[str, Any]:
    teams = saved["teams"]
    if team is None and len(teams) > 1:
        raise PurerlError(
            f"This run trained the teams {' and '.join(teams)}. Say which, with team."
        )
    if team is not None and team not in teams:
        raise PurerlError(f"This run has no team {team}. {suggestion(team, teams)}")
    return dict(teams[next(iter(teams)) if team is None else team])


def load_policy(
    run_dir: str | os.PathLike[str],
    which: Which = "last",
    team: str | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Policy:
    folder = RunFolder(run_dir)
    experiment = read_experiment(folder, changes or {})
    path, saved = Checkpoints(folder).read(which)
    own = saved_team(saved, team)
    agent = experiment.agent(Spec.from_data(own["spec"]))
    state = policy_part(agent.init(seed=0, slots=1))
    fill_from(state, own["state"], path)
    return Policy(agent, state, saved["numbers"])
