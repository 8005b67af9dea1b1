"""Environments as people write them."""

import functools
import importlib.util
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import purerl
from purerl.cli import main
from tests.games import Relay, Staggered
from tests.helpers import assert_same_bits, collected, metrics
from tests.tasks import Counter, Cue, SavedWalk, TensorCue, box

SHORT = {"rollout_steps": 12, "epochs": 1}
SCORED = {"total_steps": 24, "eval": {"episodes": 2}}
MISFITS = {
    "fraction": (box(2, low=0, high=9, dtype=np.int32), [0, 1], [0.1, 0.9]),
    "shape": (box(3), [0.0, 0.0, 0.0], [0.5]),
    "category": (spaces.Discrete(2), 1, 2),
}


class Misfit(Counter):
    def __init__(self, kind="shape", at=1):
        super().__init__(length=-1)
        space, self.good, self.bad = MISFITS[kind]
        self.observation_space, self.at = spaces.Dict(lamp=space), at

    def show(self):
        return {"lamp": np.array(self.bad if self.count == self.at else self.good)}


class MisfitGame(Staggered):
    def step(self, actions):
        return dict.fromkeys(actions, 0.5), *super().step(actions)[1:]


class MisfitTensor(TensorCue):
    observation_space = spaces.Dict(number=box(1, dtype=np.int32))


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("kind", MISFITS)
def test_a_value_that_does_not_fit_is_refused_by_name(train, kind, at):
    make = functools.partial(Misfit, kind, at)
    for env in (make, lambda: SyncVectorEnv([make])):
        with pytest.raises(purerl.PurerlError, match="declares lamp as"):
            train(SHORT, env, total_steps=1)
    with pytest.raises(SystemExit, match="declares lamp as"):
        main(["check", f"env.id={__name__}:Misfit", f"+env.kwargs={{kind:{kind},at:{at}}}"])


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize(
    "env",
    [
        {"id": Misfit, "workers": 2},
        {"id": Misfit, "kwargs": {"kind": "category", "at": 1_100}, "num_envs": 1},
        lambda: AsyncVectorEnv([Misfit]),
        MisfitGame,
        MisfitTensor,
    ],
)
def test_so_it_is_in_every_kind_of_environment_and_late_in_a_run(train, env):
    with pytest.raises(purerl.PurerlError, match=r"declares (lamp|observation|number) as"):
        train({"rollout_steps": 600, "epochs": 1}, env, total_steps=1_200)


class Loose(Counter):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], None

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, np.array([reward]), terminated, truncated, None


class LooseGame(Staggered):
    def step(self, actions):
        seen, _, terminated, truncated, _ = super().step(actions)
        return seen, dict.fromkeys(actions, np.array([1.5])), terminated, truncated, None


class LooseTensor(TensorCue):
    def step(self, state, action, noise):
        return state, torch.full_like(state, 3), state < 2


@pytest.mark.parametrize("env", [Loose, lambda: SyncVectorEnv([Loose]), LooseGame, LooseTensor])
def test_a_reward_in_an_array_and_no_info_train(train, env):
    run = train(SHORT, env, **SCORED)
    assert run.score == run.summary["train_return"] == 3


class MaskProperty(Cue):
    def __init__(self, additive=False):
        super().__init__(action="masked", delay=1)
        self.additive = additive

    @property
    def action_masks(self):
        return np.where(self.mask, 0, -np.inf) if self.additive else self.mask


def test_a_mask_may_be_a_property_but_not_logits(train):
    """The task itself raises on a forbidden action."""
    assert train(SHORT, MaskProperty, total_steps=200).summary["status"] == "finished"
    with pytest.raises(purerl.PurerlError, match="mask holds -inf"):
        train(SHORT, functools.partial(MaskProperty, additive=True), total_steps=200)


class Licensed(SavedWalk):
    running = False

    def __init__(self):
        if Licensed.running:
            raise RuntimeError("The port is taken.")
        Licensed.running = True

    def close(self):
        Licensed.running = False


def test_a_simulator_that_allows_one_instance_is_scored_and_resumes_exactly(train, capsys):
    limit = {"name": "TimeLimit", "kwargs": {"max_episode_steps": 7}}
    env, scored = {"id": Licensed, "num_envs": 1, "wrappers": [limit]}, {"episodes": 2}
    run = train(SHORT, env, total_steps=36, eval=scored)
    assert run.score == purerl.evaluate(run.dir, 2)["return_mean"]
    purerl.resume(run.dir, total_steps=72)
    assert_same_bits(run.dir, train(SHORT, env, total_steps=72).dir)
    assert "restart" not in capsys.readouterr().err


def test_evaluation_does_not_disturb_the_one_object_of_a_factory(train):
    only = Counter(length=100)
    only.close = lambda: pytest.fail("It is the user's to close.")
    run = train(SHORT, {"id": lambda: only, "num_envs": 1}, total_steps=400, eval={"episodes": 2})
    assert {row["episode/length"] for row in metrics(run.dir) if row["episode/count"]} == {100}
    assert run.score == 100


class OwnVector(VectorEnv):
    metadata: ClassVar = {}

    def __init__(self, mode, declared=False, final_obs=True, spaces=True, make=Counter):
        self.inner = SyncVectorEnv([make] * 2, autoreset_mode=mode)
        self.num_envs, self.final_obs, self.reset = 2, final_obs, self.inner.reset
        if spaces:
            self.single_observation_space = self.inner.single_observation_space
            self.single_action_space = self.inner.single_action_space
        if declared:
            self.metadata = {"autoreset_mode": mode}

    def step(self, actions):
        *result, info = self.inner.step(actions)
        return *result, info if self.final_obs else {}


class SparseWalk(SavedWalk):
    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(terminated), terminated, truncated, info


def own_vector(mode=AutoresetMode.SAME_STEP, **options):
    return functools.partial(OwnVector, mode, **options)


def listing(mode):
    inner = functools.partial(SyncVectorEnv, [Counter] * 2, autoreset_mode=mode)
    return lambda: gymnasium.wrappers.vector.DictInfoToList(inner())


@pytest.mark.parametrize(
    "env", [own_vector(), own_vector(AutoresetMode.NEXT_STEP), *map(listing, AutoresetMode)]
)
def test_vector_environments_with_no_mode_or_with_infos_as_a_list_train(train, env):
    run = train(SHORT, env, **SCORED)
    assert run.score == run.summary["train_return"] == 3
    assert metrics(run.dir)[-1]["info/success"] == 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (own_vector(final_obs=False), "declares no autoreset mode"),
        (own_vector(final_obs=False, make=SparseWalk), "declares no autoreset mode"),
        (own_vector(declared=True, final_obs=False), "gives no final_obs"),
        (own_vector(spaces=False), "has no single_observation_space"),
    ],
)
def test_a_vector_environment_is_told_what_it_lacks(train, env, message):
    with pytest.raises(purerl.PurerlError, match=message):
        train(SHORT, env, total_steps=1)


def test_an_undeclared_next_step_mode_passes_its_trial(train):
    env = own_vector(AutoresetMode.NEXT_STEP, make=SparseWalk)
    assert train(SHORT, env, **SCORED).score == 1


def test_a_stable_baselines_vector_is_named(train):
    vectors = pytest.importorskip("stable_baselines3.common.vec_env")
    for env in (vectors.DummyVecEnv([Counter]), lambda: vectors.DummyVecEnv([Counter])):
        with pytest.raises(purerl.PurerlError, match="Stable-Baselines3 VecEnv"):
            train(SHORT, env)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reused_array_keeps_its_final_observation_in_other_processes(tmp_path, shared_memory):
    def env():
        make = functools.partial(Counter, in_place=True)
        return AsyncVectorEnv([make] * 2, shared_memory, autoreset_mode=AutoresetMode.SAME_STEP)

    rollout = collected(tmp_path, algo=SHORT, env={"id": env}).rollouts[0]
    assert (rollout.next_observation[0] == rollout.observation[0] + 1).all()


class Emptying(Staggered):
    """Two of its three possible agents play four steps that pay 1. It may set no flag."""

    def __init__(self, flags=False):
        super().__init__()
        self.flags = flags

    def reset(self, seed=None, options=None):
        seen, infos = super().reset()
        self.agents = self.agents[:2]
        return seen, infos

    def step(self, actions):
        assert self.agents
        self.count += 1
        self.agents = self.agents if self.count < 4 else []
        ended = dict.fromkeys(actions, self.flags and not self.agents)
        seen = {agent: np.zeros(1, np.float32) for agent in self.agents}
        return seen, dict.fromkeys(actions, 1), ended, {}, {}


class EmptyingTurns(Relay):
    def step(self, action):
        super().step(action)
        if self.moves == 3:
            self.agents, self.rewards = [], dict.fromkeys(self.agents, 4)


@pytest.mark.parametrize("game", [Emptying, functools.partial(Emptying, True), EmptyingTurns])
def test_a_game_scores_the_true_return_of_the_agents_that_took_part(train, game):
    run = train(SHORT, game, **SCORED)
    assert run.score == run.summary["train_return"] == 4


@pytest.mark.parametrize(
    ("name", "package", "message"),
    [
        ("ALE/Pong-v5", "ale_py", "ale_py:ALE/Pong-v5"),
        ("classic/chess-v6", "chess", "needs the package chess"),
        ("Qqqqqqqq", "no_such_package", "There is no environment"),
    ],
)
def test_a_missing_environment_gets_a_short_message(train, name, package, message):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed.")
    with pytest.raises(purerl.PurerlError, match=message) as caught:
        train(SHORT, name)
    assert len(str(caught.value)) < 250
