"""`init_from`: starting a run from another's weights and normalisers."""

from typing import Any

from purerl.algos.agent import Agent
from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.core.state import State
from purerl.core.trees import named_leaves
from purerl.nets.config import Net
from purerl.runs.checkpoints import Checkpoints, fill_from
from purerl.runs.folder import RunFolder
from purerl.runs.loading import saved_team
from purerl.trainer.policy import policy_part

CHOSEN_FOR_THE_USER = ("hidden", "activation", "shared")
NO_PART_OF_THE_POLICY = ("sequence_length", "burn_in")


def with_origins_network(experiment: Experiment) -> Experiment:
    """The origin's widths and activation, where the settings leave them open."""
    if not experiment.init_from:
        return experiment
    theirs, own = RunFolder(experiment.init_from).read_config()["net"], experiment.net
    open_keys = [key for key in CHOSEN_FOR_THE_USER if getattr(own, key) is None]
    net = Net.model_validate(dict(own) | {key: theirs[key] for key in open_keys})
    for key, value in net:
        is_default = value == Net.model_fields[key].default and key not in NO_PART_OF_THE_POLICY
        if is_default and key not in open_keys and theirs.get(key, value) != value:
            raise PurerlError(
                f"init_from={experiment.init_from} was trained with net.{key}={theirs[key]}, "
                "which its weights need. Give that too."
            )
    return experiment.model_copy(update={"net": net})


def inherit(experiment: Experiment, agent: Agent, state: State, team: str | None) -> None:
    """Overwrite a fresh state. Every weight of the origin's must have its place in it."""
    origin = f"init_from={experiment.init_from}"
    path, checkpoint = Checkpoints(RunFolder(experiment.init_from or "")).read("last")
    saved = saved_team(checkpoint, team)
    if difference := agent.spec.difference(Spec.from_data(saved["spec"])):
        raise PurerlError(f"{origin} does not fit: its {difference}.")
    arrays: dict[str, Any] = saved["state"]
    normalized = any(name.startswith("tracked/observations") for name in arrays)
    if normalized and not experiment.normalize.observations:
        raise PurerlError(
            f"{path} expects normalised observations. Set normalize.observations=true."
        )
    inherited = policy_part(state)._replace(target=state.target, updates=state.updates.clone())
    leaves = named_leaves(inherited)
    for name in arrays.keys() - leaves.keys():
        if name.startswith(("params/", "frozen/")) and "/rewards." not in name:
            raise PurerlError(
                f"{origin} has the weights {name}, for which these settings have no place. Give "
                "the same algo and net as in its config.yaml."
            )
    own = {f"params/{name}" for name in experiment.algo.not_inherited()} & leaves.keys()
    fill_from(inherited, arrays | {name: leaves[name].numpy() for name in own}, path)
