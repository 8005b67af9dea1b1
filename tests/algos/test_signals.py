"""Reward signals and cloning, on tasks small enough to run eagerly."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import purerl
from purerl.algos.demos import as_transitions, sample_windows
from purerl.cli import main
from purerl.core.spec import Spec
from purerl.envs.deep_sea import DeepSea
from purerl.runs.datasets import read_episodes
from tests.helpers import (
    SMALL_NET,
    assert_trees_close,
    checkpoint,
    collected,
    metrics,
    update_arguments,
)
from tests.tasks import Counter, Cue, box

PPO = {"lr": 0.005, "rollout_steps": 16}
SAC = {
    "name": "sac",
    "lr": 0.005,
    "tau": 0.2,
    "alpha": 0.02,
    "warmup_steps": 256,
    "updates_per_step": 1 / 32,
    "batch_size": 128,
}
NO_TASK = {"extrinsic": {"strength": 0}}
SCORED = {"episodes": 20, "every": 10**9}


class Corridor(gymnasium.Env):
    """Each step costs 1 until the far end. The action that leads on alternates."""

    length = 4
    observation_space, action_space = spaces.Discrete(length + 1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.age = 0
        return 0, {}

    def step(self, action):
        self.place, self.age = (
            max(0, self.place + (1 if action == self.place % 2 else -1)),
            self.age + 1,
        )
        arrived = self.place == self.length
        return (
            self.place,
            -1.0,
            arrived,
            self.age == 2 * self.length,
            {},
        )


def expert_episodes(**kwargs):
    env, episodes = Cue(**kwargs), []
    for seed in range(12):
        (seen, info), ended, steps = env.reset(seed=seed), False, []
        while not ended:
            action = np.float32([3 + 2 * env.cue]) if env.kind == "continuous" else env.cue
            steps.append((seen, action, info.get("action_mask")))
            seen, _, ended, _, info = env.step(action)
        observations, actions, masks = map(list, zip(*steps, strict=True))
        episodes.append(
            purerl.Episode([*observations, seen], actions, True, masks if info else None)
        )
    return episodes


def best_training_return(run):
    return max(row.get("episode/return", -np.inf) for row in metrics(run.dir))


@pytest.mark.slow
@pytest.mark.parametrize("signal", [None, "curiosity", "rnd"])
def test_exploration_leads_ppo_to_a_treasure_that_chance_misses(train, signal):
    own = {"strength": 0.1, "lr": 0.005 if signal == "curiosity" else 0.001}
    run = train(
        {"lr": 0.003, "rollout_steps": 12, "entropy_coef": 0.01},
        {"id": DeepSea, "kwargs": {"size": 12}, "num_envs": 64},
        net={"hidden": [32]},
        normalize={"rewards": False},
        rewards={signal: own} if signal else {},
        total_steps=50_000,
    )
    assert best_training_return(run) > 0.5 if signal else best_training_return(run) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("signal", [None, "curiosity", "rnd"])
def test_exploration_leads_sac_up_a_hill_that_chance_does_not_climb(train, signal):
    run = train(
        SAC
        | {
            "lr": 0.002,
            "alpha_lr": 0.01,
            "tau": 0.1,
            "alpha": 0.05,
            "gamma": 0.98,
            "discrete_entropy": 0.4,
        },
        {"id": "MountainCar-v0", "num_envs": 32},
        net={"hidden": [48, 48]},
        normalize={"observations": True, "rewards": True},
        rewards={signal: {"strength": 2, "lr": 0.001, "gamma": 0.98}} if signal else {},
        total_steps=38_400,
        log={"every": 6_400},
    )
    assert best_training_return(run) > -195 if signal else best_training_return(run) == -200


@pytest.mark.parametrize("algo", [PPO, SAC])
@pytest.mark.parametrize(
    ("kwargs", "memory"), [({"action": "continuous"}, 0), ({"action": "masked", "delay": 2}, 8)]
)
def test_cloning_alone_learns_the_experts_actions(train, algo, kwargs, memory):
    net = SMALL_NET | {"memory": memory, "sequence_length": 3, "burn_in": 2}
    cloning = {"demos": expert_episodes(**kwargs), "strength": 4, "batch_size": 32}
    short = (
        {"rollout_steps": 2, "epochs": 2}
        if algo is PPO
        else {"warmup_steps": 0, "updates_per_step": 1 / 8, "batch_size": 6}
    )
    run = train(
        algo | short,
        {"id": Cue, "kwargs": kwargs},
        net=net,
        rewards=NO_TASK,
        cloning=cloning,
        total_steps=480,
        eval=SCORED,
    )
    assert run.score == 1
    if not memory:
        assert purerl.load(run.dir).act(np.float32([1, 1, 0]))[0] == pytest.approx(5, abs=0.2)


def test_cloning_anneals_to_nothing():
    cloning = purerl.Cloning(demos="any", strength=2, steps=100)
    assert [cloning.strength_at(step) for step in (0, 50, 100, 200)] == [2, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "vail"), [(PPO, False), (PPO, True), (SAC, False)])
def test_gail_alone_learns_to_finish_quickly(train, algo, vail):
    expert = purerl.Episode(np.arange(5), np.arange(4) % 2, terminated=True)
    env = {
        "id": Corridor,
        "num_envs": 16,
    }
    rewards = NO_TASK | {"gail": {"demos": [expert], "vail": vail, "lr": 0.003, "gamma": 0.9}}
    run = train(
        algo,
        env,
        net=SMALL_NET,
        rewards=rewards,
        total_steps=4_096 if algo is PPO else 12_288,
        eval=SCORED,
    )
    assert run.score == -4
    multiplier = checkpoint(run.dir)["teams"]["all"]["state"]["frozen/rewards.gail/multiplier"]
    assert (multiplier != 1) == vail


@pytest.mark.parametrize(
    "algo", [PPO | {"entropy_coef": 0.1}, {"name": "a2c"}, SAC | {"warmup_steps": 0}]
)
def test_without_strength_a_stream_has_no_effect_and_with_none_left_the_actor_rests(train, algo):
    def params(algo=algo, **rewards):
        return purerl.load(
            train(algo, Cue, net=SMALL_NET | {"shared": True}, rewards=rewards, total_steps=128).dir
        ).params

    assert_trees_close(
        params(rnd={"strength": 0, "gamma": 0.1}),
        params(rnd={"strength": 0, "lr": 0.1}),
        rtol=0,
        atol=0,
    )
    resting, first = params(**NO_TASK), params(algo | {"lr": 0})
    assert_trees_close(
        (resting["actor"], resting["trunk"]), (first["actor"], first["trunk"]), rtol=0, atol=0
    )


class Constant(purerl.RewardSignal):
    """A user's signal, which goes on through termination."""

    episodic = False

    def reward(self, model, statistics, batch, numbers):
        return torch.full_like(batch.reward, 2.0)


def test_each_stream_has_its_own_gamma_head_strength_and_logged_reward(tmp_path, train):
    settings = {
        "env": {"id": Counter, "kwargs": {"length": 1, "terminates": True}},
        "rewards": {"own": Constant(strength=0.25, gamma=0.5)},
    }
    _, batch, *_ = update_arguments(collected(tmp_path, algo={"rollout_steps": 2}, **settings))
    assert torch.allclose(
        batch.target("advantage"),
        (batch.target("return") - batch.target("value")) @ torch.tensor([1, 0.25]),
    )

    run = train(
        {"lr": 0.03, "rollout_steps": 2, "lr_schedule": "linear"}, total_steps=640, **settings
    )
    assert (metrics(run.dir)[-1]["reward/extrinsic"], metrics(run.dir)[-1]["reward/own"]) == (1, 2)
    policy = purerl.load(run.dir, rewards=settings["rewards"])
    nets, state = policy.agent.nets, policy.state
    first, after = nets.value(
        state.params, nets.look(state.params, state, (torch.tensor([[0.0], [1]]),), None, None)
    )
    assert first.tolist() == pytest.approx([1, 2 + 0.5 * float(after[1])], abs=0.05)


def test_sacs_entropy_enters_once_however_many_streams_there_are(tmp_path):
    learner = collected(
        tmp_path,
        algo={"name": "sac", "gamma": 0.5},
        env={"id": Counter},
        net=SMALL_NET,
        rewards={"own": Constant(strength=3, gamma=0.5)},
    )
    (state, batch, _, noise, numbers), agent = update_arguments(learner), learner.trainer.agent
    numbers = agent.streams.with_stream_numbers(agent._with_followers(numbers))
    batch = agent.streams.with_rewards(state, batch, numbers)
    cold = state._replace(params=state.params | {"log_alpha": torch.tensor([-99.0])})
    warm, cold = (
        agent.algo.soft_target(agent.nets, each, batch, noise, numbers) for each in (state, cold)
    )
    entropy = agent.nets.policy(
        state.params, agent.nets.next_view(state.params, state, batch)
    ).entropy()
    torch.testing.assert_close((warm - cold) @ numbers["strengths"], 0.5 * entropy)


def test_every_demonstrated_step_is_sampled_equally_often():
    demos = as_transitions(
        Spec(box(1), spaces.Discrete(2)),
        [purerl.Episode(np.arange(6.0)[:, None], np.zeros(5, int))],
    )
    windows = sample_windows(demos, (torch.arange(7) + 0.5) / 7, length=3, burn_in=1)
    assert windows.observation[0][windows.valid].ravel().long().bincount().tolist() == [3] * 5


@pytest.mark.parametrize(
    "kwargs",
    [{"observation": "dict", "action": "mixed"}, {"observation": "image", "action": "masked"}],
)
def test_a_recorded_dataset_holds_what_was_played_and_teaches(train, kwargs):
    env = {"id": "tests.tasks:Cue", "kwargs": kwargs | {"delay": 1}}
    run = train(PPO, env, total_steps=1)
    main(["record", str(run.dir), "--episodes", "3", "--dataset", "me/expert-v0"])
    policy = purerl.load(run.dir)
    episodes = read_episodes("me/expert-v0", policy.spec)
    steps = as_transitions(policy.spec, episodes)
    assert steps.terminated.tolist() == [False, True] * 3
    replayed, _ = policy.agent.act(policy.state, steps.observation, steps.mask, {}, None, {})
    torch.testing.assert_close(steps.action, replayed)
    assert steps.mask is None or (
        not steps.mask.all() and set(steps.observation[0].unique().tolist()) == {0, 255}
    )
    assert (
        "cloning/loss"
        in metrics(train(PPO, env, cloning={"demos": "me/expert-v0"}, total_steps=1).dir)[0]
    )
    with pytest.raises(purerl.PurerlError, match="exists"):
        purerl.record(run.dir, "me/expert-v0")


def test_demonstrations_of_other_spaces_are_refused_by_field(train):
    purerl.record(train(PPO, "tests.tasks:Cue", total_steps=1).dir, "me/cue-v0", 2)
    with pytest.raises(
        purerl.PurerlError, match=r"its action is Discrete\(3, start=-1\), not Discrete\(4\)"
    ):
        train(PPO, {"id": Cue, "kwargs": {"action": "masked"}}, cloning={"demos": "me/cue-v0"})
    with pytest.raises(purerl.PurerlError, match=r"observation has shape \(3,\), not \(4,\)"):
        train(PPO, cloning={"demos": expert_episodes(action="masked")})
