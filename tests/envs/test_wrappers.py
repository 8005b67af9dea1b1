"""Scores and resuming under wrappers, and with long episodes."""

from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import purerl
from purerl.cli import main
from purerl.config import Experiment
from purerl.envs.task import Task
from purerl.runs.folder import RunFolder
from purerl.training.evaluation import play_episodes
from tests.games import Relay, Staggered
from tests.helpers import assert_same_bits, collected, metrics
from tests.tasks import Counter, SavedWalk

SHORT = {"rollout_steps": 12, "epochs": 1}
SCORED = {"total_steps": 24, "eval": {"episodes": 2}}


class OwnNormalizer(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean = self.mean + 0.001 * (observation - self.mean)
        return observation - self.mean


class OwnNoise(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.generator = np.random.default_rng(0)

    def observation(self, observation):
        return observation + self.generator.random(1, np.float32)


class OwnStack(gymnasium.ObservationWrapper):
    last = 0.0

    def observation(self, observation):
        shown, self.last = observation + self.last, observation
        return shown


def copies(kind, make, **options):
    return lambda: kind([make] * 2, **options)


def normalized():
    return wrappers.NormalizeObservation(Counter())


@pytest.mark.parametrize(
    "env",
    [
        {"id": Counter, "wrappers": ["NormalizeObservation"]},
        {"id": Counter, "wrappers": [OwnNormalizer]},
        normalized,
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter])),
        copies(SyncVectorEnv, normalized),
        copies(AsyncVectorEnv, normalized),
    ],
)
def test_running_observation_statistics_are_refused(train, env):
    with pytest.raises(purerl.PurerlError, match=r"normalize\.observations=true"):
        train(SHORT, env, total_steps=1)


def test_check_refuses_them_too():
    with pytest.raises(SystemExit, match=r"normalize\.observations=true"):
        main(["check", "env.wrappers=[NormalizeObservation]", "compile=false"])


def test_noise_and_stacks_of_frames_are_not_refused(train):
    stack = {"name": "FrameStackObservation", "kwargs": {"stack_size": 3}}
    env = {"id": Counter, "wrappers": [OwnNoise, OwnStack, stack]}
    assert train(SHORT, env, **SCORED).score == 3


def tenfold(env=None):
    return wrappers.TransformReward(env or Counter(), lambda reward: 10 * reward)


class Skip(gymnasium.Wrapper):
    def step(self, action):
        for _ in range(3):
            observation, _, *rest = self.env.step(action)
        return observation, 30.0, *rest


class Curriculum(gymnasium.RewardWrapper):
    def reset(self, **arguments):
        self.env = Counter()
        return self.env.reset(**arguments)

    def reward(self, reward):
        return 10 * reward


@pytest.mark.parametrize(
    "env",
    [
        {"id": Counter, "wrappers": [tenfold]},
        {"id": Counter, "wrappers": [Skip]},
        {"id": Counter, "wrappers": [Curriculum]},
        {"id": tenfold, "workers": 2},
        tenfold(),
        lambda: wrappers.vector.TransformReward(SyncVectorEnv([Counter]), lambda r: 10 * r),
        *(
            copies(kind, tenfold, autoreset_mode=mode)
            for kind in (SyncVectorEnv, AsyncVectorEnv)
            for mode in AutoresetMode
        ),
    ],
)
def test_the_score_is_the_tasks_own_return(train, env):
    run = train(SHORT, env, **SCORED)
    row = metrics(run.dir)[-1]
    assert run.score == run.summary["train_return"] == row["episode/return"] == 3
    assert row["episode/wrapped_return"] == 30
    assert not any("purerl" in key for key in row)


def test_learning_takes_the_wrapped_reward(tmp_path, train):
    assert (collected(tmp_path, algo=SHORT, env={"id": tenfold}).rollouts[0].reward == 10).all()
    run = train(SHORT, {"id": Counter, "wrappers": ["NormalizeReward"]}, **SCORED)
    assert purerl.record(run.dir, "own/task-v0", 1)["return_mean"] == run.score == 3
    assert minari.load_dataset("own/task-v0")[0].rewards.tolist() == [1, 1, 1]


def test_the_wrappers_of_a_registration_belong_to_the_task(train, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Ten-v0", EnvSpec("Ten-v0", tenfold))
    for env in ("Ten-v0", lambda: tenfold(gymnasium.make("Ten-v0"))):
        assert train(SHORT, env, **SCORED).score == 30


class Spiteful(BaseWrapper):
    @property
    def rewards(self):
        return {agent: -reward for agent, reward in self.env.rewards.items()}


class Generous(BaseParallelWrapper):
    def step(self, actions):
        seen, _, *rest = self.env.step(dict.fromkeys(actions, 1))
        return seen, dict.fromkeys(actions, 10), *rest


def test_games_are_won_by_their_own_rewards(train):
    run = train(SHORT, {"id": Relay, "wrappers": [Spiteful]}, self_play={}, **SCORED)
    assert purerl.evaluate(run.dir, 4)["seats"]["first"] == {"wins": 2, "draws": 0, "losses": 0}
    run = train(SHORT, {"id": Staggered, "wrappers": [Generous]}, **SCORED)
    assert (run.score, run.summary["train_return"]) == (2, 2)


class Fading(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward / self.steps


class SavedFading(Fading):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def fading_closure(env):
    paid = []
    return wrappers.TransformReward(env, lambda reward: paid.append(reward) or reward / len(paid))


@pytest.mark.parametrize("env", [SavedWalk, "Pendulum-v1"])
@pytest.mark.parametrize(
    ("wrapper", "comes_back"),
    [
        ("NormalizeReward", True),
        ({"name": "FrameStackObservation", "kwargs": {"stack_size": 3}}, True),
        ({"name": "DelayObservation", "kwargs": {"delay": 2}}, True),
        ({"name": "StickyAction", "kwargs": {"repeat_action_probability": 0.9}}, True),
        ({"name": "MaxAndSkipObservation", "kwargs": {"skip": 2}}, True),
        ("TimeAwareObservation", True),
        (SavedFading, True),
        (Fading, False),
        (fading_closure, False),
    ],
)
def test_a_wrappers_state_comes_back_or_episodes_restart(train, capsys, env, wrapper, comes_back):
    limit = {"name": "TimeLimit", "kwargs": {"max_episode_steps": 7}}
    env = {"id": env, "wrappers": [limit, wrapper, "RecordEpisodeStatistics"], "num_envs": 2}
    run = train(SHORT, env, total_steps=24)
    purerl.resume(run.dir, total_steps=48, env=env)
    assert ("episodes restart" not in capsys.readouterr().err) == comes_back
    if comes_back:
        assert_same_bits(run.dir, train(SHORT, env, total_steps=48).dir)


class SavedCopies(SyncVectorEnv):
    def state_dict(self):
        return [(env.state_dict(), env.np_random.bit_generator.state) for env in self.envs]

    def load_state_dict(self, state):
        for env, (own, generator) in zip(self.envs, state, strict=True):
            env.load_state_dict(own)
            env.np_random.bit_generator.state = generator


def test_so_does_that_of_wrappers_in_workers_and_around_vectors(train, capsys):
    def vector():
        return wrappers.vector.NormalizeReward(
            SavedCopies([SavedWalk] * 2, autoreset_mode="Disabled")
        )

    workers = {"id": SavedWalk, "wrappers": ["NormalizeReward"], "num_envs": 2, "workers": 2}
    for env in (workers, vector):
        run = purerl.resume(train(SHORT, env, total_steps=24).dir, total_steps=48, env=env)
        assert_same_bits(run.dir, train(SHORT, env, total_steps=48).dir)
    assert "restart" not in capsys.readouterr().err


def test_without_max_steps_only_an_endless_episode_is_cut():
    def task(length, **env):
        return Task(
            Experiment.parse({"env": {"id": Counter, "kwargs": {"length": length}} | env}).env
        )

    evaluation = play_episodes(task(12_000), "all", None, 1, seed=0, max_steps=None)
    assert (evaluation.returns, evaluation.cut_off) == ([12_000], 0)
    assert task(-1).max_steps(None) == 100_000
    limit = {"name": "TimeLimit", "kwargs": {"max_episode_steps": 300_000}}
    assert task(-1, wrappers=[limit]).max_steps(None) >= 300_000


def test_a_cut_episode_is_recorded_as_truncated(train):
    run = train(SHORT, {"id": Counter, "kwargs": {"length": 9, "terminates": True}}, total_steps=1)
    assert purerl.record(run.dir, "own/cut-v0", 1, eval={"max_steps": 4})["cut_off"] == 1
    episode = minari.load_dataset("own/cut-v0")[0]
    assert (episode.terminations.any(), episode.truncations[-1]) == (False, True)


class Picky(Counter):
    def __init__(self, sizes, scale):
        assert (sizes, scale) == ({"rooms": [(1, 2)]}, 2.0)
        super().__init__()


def test_tuples_and_numpy_numbers_come_back_from_the_folder(train):
    env = {"id": Picky, "kwargs": {"sizes": {"rooms": [(1, 2)]}, "scale": np.float64(2)}}
    run = train(SHORT, env, total_steps=1)
    saved = RunFolder(run.dir).read_config()["env"]
    assert (saved["kwargs"]["scale"], saved["tuples"]) == (2.0, ["kwargs.sizes.rooms.0"])
    purerl.resume(run.dir, total_steps=200)
    main(["train", f"{run.dir}/config.yaml", "run_dir=again"])
    assert purerl.evaluate("again", 1)["return_mean"] == 3


def test_a_list_from_the_command_line_becomes_the_tuple_that_is_asked_for():
    reshape = "env.wrappers=[{name:ReshapeObservation,kwargs:{shape:[2,2]}}]"
    main(["train", reshape, "total_steps=1", "compile=false", "eval.episodes=0", "run_dir=run"])
    assert purerl.evaluate("run", 1)["return_mean"] > 0


class LateNormalizer(gymnasium.ObservationWrapper):
    """It waits for 100 observations, and needs a file and its environment."""

    def __init__(self, env):
        super().__init__(env)
        self.log, self.total, self.count = Path("log").open("a"), 0.0, 0  # noqa: SIM115

    def observation(self, observation):
        print(self.unwrapped.length, file=self.log)
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count * (self.count > 100)

    def close(self):
        self.log.close()


def test_a_normaliser_with_a_warm_up_and_a_log_is_refused_too(train):
    with pytest.raises(purerl.PurerlError, match=r"LateNormalizer.*normalize\.observations"):
        train("a2c", lambda: LateNormalizer(Counter()))
    assert len(Path("log").read_text().splitlines()) < 10
