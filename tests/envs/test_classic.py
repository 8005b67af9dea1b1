import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from torch.fx.experimental.proxy_tensor import make_fx

from purerl.envs.classic import TWINS
from purerl.envs.tensor import AsGymnasium, TensorEnv

every_twin = pytest.mark.parametrize("env_id", TWINS)

# Ranges of states that take in every wall, goal and speed limit.
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "Pendulum-v1": ([-math.pi, -8], [math.pi, 8]),
    "Acrobot-v1": ([-math.pi, -math.pi, -12, -20], [math.pi, math.pi, 12, 20]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}


def random_batch(env_id, count):
    rng = np.random.default_rng(0)
    low, high = STATES[env_id]
    states = torch.tensor(rng.uniform(low, high, (count, len(low))), dtype=torch.float32)
    space = TWINS[env_id]().action_space
    if isinstance(space, spaces.Discrete):
        return states, torch.tensor(rng.integers(space.n, size=count))
    beyond_bounds = rng.uniform(1.5 * space.low, 1.5 * space.high, (count, 1))
    return states, torch.tensor(beyond_bounds, dtype=torch.float32)


def gymnasium_step(reference, state, action):
    reference.reset(seed=0)
    reference.state = state.double().numpy()
    return reference.step(action.numpy()[()])[:3]


@every_twin
def test_spaces_and_time_limit_are_gymnasiums(env_id):
    env, reference = TWINS[env_id](), gymnasium.make(env_id)
    assert env.observation_space == reference.observation_space
    assert env.action_space == reference.action_space
    assert env.max_episode_steps == reference.spec.max_episode_steps


@every_twin
def test_the_same_uniform_numbers_give_gymnasiums_reset(env_id):
    env, reference = TWINS[env_id](), gymnasium.make(env_id)
    noise = np.array([np.random.default_rng(seed).random(env.reset_noise) for seed in range(50)])
    observations = env.observe(env.reset(torch.tensor(noise, dtype=torch.float32)))
    expected = [reference.reset(seed=seed)[0] for seed in range(50)]
    assert observations.dtype == torch.float32
    np.testing.assert_allclose(observations, expected, atol=1e-6)


@every_twin
def test_a_step_from_anywhere_is_gymnasiums(env_id):
    env, reference = TWINS[env_id](), gymnasium.make(env_id).unwrapped
    states, actions = random_batch(env_id, 1000)
    steps = [gymnasium_step(reference, *pair) for pair in zip(states, actions, strict=True)]
    observations, rewards, ends = map(np.array, zip(*steps, strict=True))

    state, reward, terminated = env.step(states, actions, torch.empty(1000, 0))

    assert (state.dtype, reward.dtype, terminated.dtype) == (
        torch.float32,
        torch.float32,
        torch.bool,
    )
    # At full spin, Acrobot's long Runge-Kutta step magnifies float32's rounding.
    tolerance = 1e-3 if env_id == "Acrobot-v1" else 1e-6
    np.testing.assert_allclose(env.observe(state), observations, rtol=1e-6, atol=tolerance)
    np.testing.assert_allclose(reward, rewards, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(terminated, ends)
    assert ends.any() == (env_id != "Pendulum-v1")


@pytest.mark.parametrize(
    ("env_id", "policy", "reaches_an_end"),
    [
        ("CartPole-v1", lambda seen: 1, True),
        ("Pendulum-v1", lambda seen: np.float32([2 * np.sign(seen[2])]), False),
        ("Acrobot-v1", lambda seen: 2 * int(seen[5] > 0), True),
        ("MountainCar-v0", lambda seen: 2 * int(seen[1] > 0), True),
        ("MountainCarContinuous-v0", lambda seen: np.float32([np.sign(seen[1])]), True),
    ],
)
def test_a_whole_episode_is_gymnasiums(env_id, policy, reaches_an_end):
    env, reference = TWINS[env_id](), gymnasium.make(env_id)
    expected, _ = reference.reset(seed=0)
    state = torch.tensor(reference.unwrapped.state, dtype=torch.float32)[None]
    ended = truncated = False
    while not (ended or truncated):
        action = policy(expected)
        expected, paid, ended, truncated, _ = reference.step(action)
        state, reward, terminated = env.step(state, torch.tensor(action)[None], torch.empty(1, 0))
        np.testing.assert_allclose(env.observe(state)[0], expected, atol=2e-3)
        assert reward.item() == pytest.approx(paid, abs=2e-3)
        assert terminated.item() == ended
    assert ended == reaches_an_end


@pytest.mark.parametrize(
    ("env_id", "coast"), [("MountainCar-v0", 1), ("MountainCarContinuous-v0", [0.0])]
)
def test_the_left_wall_stops_the_car_and_the_goal_needs_forward_motion(env_id, coast):
    states = torch.tensor([[-1.19, -0.05], [0.59, 0.05], [0.58, -0.02]])
    state, _, terminated = TWINS[env_id]().step(
        states, torch.tensor([coast] * 3), torch.empty(3, 0)
    )
    assert state[0].tolist() == pytest.approx([-1.2, 0])
    assert state[1, 0].item() == pytest.approx(0.6)
    assert terminated.tolist() == [False, True, False]


@every_twin
def test_vmap_and_tracing_change_nothing(env_id):
    env = TWINS[env_id]()

    def everything(state, action, noise):
        state, reward, terminated = env.step(state, action, noise[:, :0])
        return env.reset(noise), env.observe(state), state, reward, terminated

    noise = torch.rand(24, env.reset_noise, generator=torch.Generator().manual_seed(0))
    flat = (*random_batch(env_id, 24), noise)
    members = [tensor.unflatten(0, (3, 8)).clone() for tensor in flat]
    traced = make_fx(torch.vmap(everything))(*map(torch.zeros_like, members))

    expected = [tensor.unflatten(0, (3, 8)) for tensor in everything(*flat)]
    torch.testing.assert_close(torch.vmap(everything)(*members), expected)
    torch.testing.assert_close(traced(*members), expected)
    assert not list(traced.buffers()), "a constant is a tensor"
    assert all(torch.equal(a.flatten(0, 1), b) for a, b in zip(members, flat, strict=True))


class Echo(TensorEnv):
    """Shows its last action and noise. Ends when told to, and forbids repeating a choice."""

    max_episode_steps = 3
    reset_noise = 1
    step_noise = 1
    action_space = spaces.Dict(
        choice=spaces.Discrete(3, start=-1),
        rest=spaces.Tuple([spaces.MultiBinary(1), spaces.Box(-1, 1, (2, 2), np.float64)]),
    )
    observation_space = spaces.Tuple([action_space, spaces.Box(0, 1, (1,))])

    def reset(self, noise):
        count = len(noise)
        rest = (torch.zeros(count, 1, dtype=torch.int8), torch.zeros(count, 2, 2).double())
        return {"choice": torch.zeros(count, dtype=torch.int64), "rest": rest}, noise

    def observe(self, state):
        return state

    def step(self, state, action, noise):
        assert [part.dtype for part in action["rest"]] == [torch.int8, torch.float64]
        return (action, noise), action["choice"].float(), action["rest"][0][:, 0] == 1

    def mask(self, state):
        return state[0]["choice"][:, None] != torch.arange(-1, 2)


def echo_action(choice, stop=0):
    return {"choice": choice, "rest": ([stop], [[0.1, 0.2], [0.3, 0.4]])}


@pytest.mark.filterwarnings("ignore:.*(Box|box) (observation|action) space")
@pytest.mark.parametrize("kind", [*TWINS.values(), Echo])
def test_as_gymnasium_passes_gymnasiums_checker(kind):
    env = AsGymnasium(kind())
    check_env(env, skip_render_check=True)
    observation, info = env.reset(seed=0)
    assert observation in env.observation_space
    assert ("action_mask" in info) == (kind is Echo)


def test_as_gymnasium_carries_nested_values_and_the_mask():
    env = AsGymnasium(Echo())
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [1, 0, 1]
    observation, reward, terminated, truncated, info = env.step(echo_action(-1, stop=1))
    assert observation in env.observation_space
    assert observation[0]["choice"] == -1
    assert observation[0]["rest"][1].tolist() == [[0.1, 0.2], [0.3, 0.4]]
    assert (reward, terminated, truncated) == (-1.0, True, False)
    assert info["action_mask"].tolist() == [0, 1, 1]


def test_as_gymnasium_truncates_every_episode_at_the_limit():
    env = AsGymnasium(Echo())
    for _ in range(2):
        env.reset()
        assert [env.step(echo_action(0))[3] for _ in range(3)] == [False, False, True]


def test_as_gymnasium_draws_its_noise_from_the_seed():
    def noise(seed):
        env = AsGymnasium(Echo())
        return [env.reset(seed=seed)[0][1].item(), env.step(echo_action(0))[0][1].item()]

    assert noise(0) == noise(0)
    assert len({*noise(0), *noise(1)}) == 4


def test_changing_an_observation_leaves_the_state_alone():
    env = AsGymnasium(TWINS["CartPole-v1"]())
    env.reset(seed=0)[0][:] = 100
    assert abs(env.step(0)[0]).max() < 1


def test_as_gymnasium_refuses_a_step_before_a_reset():
    with pytest.raises(gymnasium.error.ResetNeeded):
        AsGymnasium(Echo()).step(echo_action(0))
