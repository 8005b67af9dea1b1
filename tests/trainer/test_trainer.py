"""The iteration as a pure function."""

import json

import numpy as np
import pytest
import torch

import purerl
from purerl.cli import main
from purerl.core.noise import repeated, sample_noise, seeded_rng
from purerl.core.trees import named_leaves, tree_index, tree_leaves, tree_map
from purerl.runs.folder import RunFolder
from tests.helpers import assert_same_bits, assert_trees_close
from tests.tasks import Cue, TensorCue

ALGORITHMS = {
    "ppo": {"name": "ppo", "rollout_steps": 6, "epochs": 2, "minibatch_size": 12},
    "a2c": {"name": "a2c", "rollout_steps": 6},
    "sac": {
        "name": "sac",
        "rollout_steps": 6,
        "warmup_steps": 0,
        "updates_per_step": 0.1,
        "batch_size": 12,
        "replay_size": 64,
    },
}
EACH = pytest.mark.parametrize(
    ("name", "memory"), [(name, memory) for name in ALGORITHMS for memory in (0, 4)]
)
CLOSE = {"atol": 1e-4, "rtol": 1e-3, "equal_nan": True}  # No episode may have ended.


def small(name, memory=0, env="Pendulum-v1", **settings):
    net = {
        "hidden": [8],
        "activation": "tanh",
        "memory": memory,
        "sequence_length": 3,
        "burn_in": 1,
    }
    usual = {"net": net, "normalize": {"observations": True}}
    return purerl.Trainer(ALGORITHMS[name], {"id": env, "num_envs": 4}, **usual | settings)


def noises(trainer, count, seed=0):
    rng = np.random.default_rng(seed)
    return [trainer.noise(rng) for _ in range(count)]


@EACH
def test_a_step_changes_no_argument_and_vmap_equals_a_loop(name, memory):
    trainer = small(name, memory)
    states = [trainer.init(seed) for seed in range(3)]
    if name == "sac":  # Members that make different numbers of updates.
        states[1] = states[1]._replace(paid_steps=torch.tensor(30))
    stacked = purerl.stack(states)
    assert all(isinstance(leaf, torch.Tensor) for leaf in torch.utils._pytree.tree_leaves(stacked))
    for round in range(3):
        noise = noises(trainer, 3, round)
        before = tree_map(torch.clone, (states, noise))
        alone = [trainer.step(*pair) for pair in zip(states, noise, strict=True)]
        assert_trees_close((states, noise), before, rtol=0, atol=0)
        stacked, metrics = torch.vmap(trainer.step)(stacked, purerl.stack(noise))
        assert_trees_close((stacked, metrics), purerl.stack(alone), **CLOSE)
        states = [state for state, _ in alone]
    assert stacked.tracked.observations[0].seen.tolist() == [72] * 3 and stacked.updates.all()


@EACH
@pytest.mark.parametrize(("key", "step"), [("lr", 1e-4), ("gamma", 0.02)])
def test_the_gradient_of_a_step_equals_finite_differences(name, memory, key, step):
    trainer = small(name, memory)
    *earlier, noise = noises(trainer, 4)
    # Past the optimiser's first step, which is nearly a sign, and so too sharp for differences.
    state, _ = purerl.scan(trainer.step, trainer.init(0), purerl.stack(earlier))

    def moved(value):
        new, _ = trainer.step(state._replace(numbers=state.numbers | {key: value}), noise)
        return torch.cat([leaf.flatten() for leaf in tree_leaves(new.params)]).double()

    at = torch.tensor({"lr": 1e-3, "gamma": 0.8}[key])
    wanted = (moved(at + step) - moved(at - step)) / (2 * step)
    direction = wanted / wanted.norm()
    slope = torch.func.grad(lambda value: moved(value) @ direction)
    assert wanted.norm() > 0 and slope(at) == pytest.approx(float(wanted.norm()), rel=0.03)
    assert torch.func.grad(slope)(at).isfinite()


@EACH
def test_the_first_step_has_finite_gradients_by_every_number_and_weight(name, memory):
    trainer = small(name, memory)
    state, (noise,) = trainer.init(0), noises(trainer, 1)

    def size(numbers, params):
        new, _ = trainer.step(state._replace(numbers=numbers, params=params), noise)
        return sum(leaf.square().sum() for leaf in tree_leaves(new.params))

    slopes = torch.func.grad(size, (0, 1))(state.numbers, state.params)
    assert [k for k, leaf in named_leaves(slopes).items() if not leaf.isfinite().all()] == []
    assert slopes[0]["lr"] != 0 and slopes[0]["gamma"] != 0


@pytest.mark.parametrize(
    ("name", "env", "members", "native"),
    [
        *(("ppo", TensorCue, members, False) for members in (0, 2)),
        *(("sac", "Pendulum-v1", members, False) for members in (0, 2)),
        pytest.param("ppo", TensorCue, 0, True, marks=pytest.mark.slow),
        pytest.param("sac", "Pendulum-v1", 2, True, marks=pytest.mark.slow),
    ],
)
def test_many_iterations_in_one_jitted_call_equal_a_python_loop(
    request, name, env, members, native
):
    if not native:
        request.getfixturevalue("taped")
    trainer = small(name, env=env)

    def many(state, noise):
        return purerl.scan(trainer.step, state, noise)

    each = [(trainer.init(k), purerl.stack(noises(trainer, 4, k))) for k in range(members or 1)]
    function, arguments = (purerl.vmap(many), purerl.stack(each)) if members else (many, each[0])
    wanted = function(*arguments)
    assert_trees_close(purerl.jit(function, True)(*arguments), wanted, **CLOSE)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_train_is_the_same_step_with_effects_around_it(train, taped, name):
    algo = ALGORITHMS[name] | {"lr_schedule": "linear"}
    settings = {"env": {"id": "Pendulum-v1", "num_envs": 4}, "total_steps": 96, "seed": 3}
    trainer = purerl.Trainer(algo, **settings, net={"hidden": [8]})
    state, step = trainer.init(), purerl.jit(trainer.step)
    acting, learning = (seeded_rng(3, purpose) for purpose in ("actions", "updates"))
    for _ in range(4):
        act = sample_noise(repeated(trainer.act_requests, 6), acting)
        noise = {"act": act, "learn": trainer.learn_noise(learning)}
        state, _ = step(trainer.scheduled(state), noise)
    run = train(algo, **settings, net={"hidden": [8]})
    assert_same_bits(trainer.save(state, "mine"), run.dir)
    assert RunFolder("mine").read_config()["algo"] == RunFolder(run.dir).read_config()["algo"]


def test_a_rate_that_follows_another_follows_the_states():
    trainer = small("sac")
    state = trainer.init(0)
    still = state._replace(numbers=state.numbers | {"lr": torch.tensor(0.0)})
    assert_trees_close(trainer.step(still, noises(trainer, 1)[0])[0].params, state.params)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_saved_state_is_a_run_with_its_own_seed_and_numbers(name):
    trainer = small(name, 4, compile=False, eval={"episodes": 0})
    state = trainer.init(seed=5)
    state = state._replace(numbers=state.numbers | {"lr": torch.tensor(0.02)})
    for noise in noises(trainer, 2):
        state, _ = trainer.step(state, noise)
        folder = trainer.save(state, "mine")
    config, observation = RunFolder(folder).read_config(), [1.0, 0.0, 0.5]
    assert (config["seed"], config["algo"]["lr"]) == (5, 0.02)
    assert purerl.load(folder).act(observation)[0] == trainer.policy(state).act(observation)[0]
    assert purerl.resume(folder, total_steps=96).summary["env_steps"] == 96
    with pytest.raises(purerl.PurerlError, match="already holds a run"):
        trainer.save(state, "mine")
    with pytest.raises(purerl.PurerlError, match="population's state"):
        trainer.policy(purerl.stack([state, state]))


def edited(state, **numbers):
    return state._replace(numbers=state.numbers | tree_map(torch.tensor, numbers))


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("sac", "alpha", "Give it to Trainer"),
        ("sac", "warmup_steps", "Give it to Trainer"),
        ("ppo", "initial_log_std", "Give it to Trainer"),
        ("ppo", "gama", "Did you mean gamma"),
    ],
)
def test_a_number_that_would_have_no_effect_is_refused(name, key, message):
    trainer = small(name)
    state = edited(trainer.init(0), **{key: 0.5})
    with pytest.raises(purerl.PurerlError, match=message):
        purerl.jit(trainer.step)(state, noises(trainer, 1)[0])
    with pytest.raises(purerl.PurerlError, match=message):
        trainer.save(state, "mine")


def test_added_numbers_equal_the_same_settings():
    numbers = {"critic_lr": 0.01, "max_grad_norm": 0.1}
    folders = []
    for given, added in (({}, numbers | {"rewards.extrinsic.gamma": 0.5}), (numbers, {})):
        rewards = {"extrinsic": {"gamma": None if added else 0.5}}
        trainer = purerl.Trainer(
            ALGORITHMS["sac"] | given, "Pendulum-v1", net={"hidden": [8]}, rewards=rewards
        )
        state, noise = edited(trainer.init(0), **added), purerl.stack(noises(trainer, 3))
        state, _ = purerl.scan(trainer.step, state, noise)
        folders.append(trainer.save(state, f"run{len(folders)}"))
    assert state.updates > 0
    assert_same_bits(*folders)
    first, second = (RunFolder(folder).read_config() for folder in folders)
    assert (first["algo"], first["rewards"]) == (second["algo"], second["rewards"])


def test_save_refuses_what_it_cannot_record(taped):
    trainer = small("sac")
    state = trainer.init(0)
    new, _ = purerl.jit(trainer.step)(state, noises(trainer, 1)[0])
    for wrong, message in (
        (state, "donated"),
        (edited(new, gamma=1.5), "gamma=1.5"),
        (new._replace(numbers={}), "lacks"),
        (small("sac", memory=4).init(0), "another trainer's state"),
        (small("sac", env="MountainCarContinuous-v0").init(0), "another trainer's state"),
    ):
        with pytest.raises(purerl.PurerlError, match=message):
            trainer.save(wrong, "mine")


def test_schedules_apply_to_a_population_and_refuse_to_undo_an_edit():
    trainer = purerl.Trainer(purerl.A2C(lr=0.5, lr_schedule="linear"), total_steps=100)
    states = edited(purerl.stack([trainer.init(0)] * 2), gamma=np.float32([0.5, 0.25]))
    states = trainer.scheduled(states._replace(env_steps=torch.tensor([50, 75])))
    assert [states.numbers[key].tolist() for key in ("lr", "gamma")] == [[0.25, 0.125], [0.5, 0.25]]
    own = edited(purerl.unstack(states)[0], lr=0.1)._replace(env_steps=torch.tensor(60))
    for use in (trainer.scheduled, lambda state: trainer.save(state, "mine")):
        with pytest.raises(purerl.PurerlError, match="follows a schedule"):
            use(own)


def test_the_return_is_of_the_copies_that_have_ended_an_episode():
    trainer = small("a2c")
    state, (first, second) = trainer.init(0), noises(trainer, 2)

    def returns(numbers, age):
        new, before = trainer.step(state._replace(numbers=numbers), first)
        new, after = trainer.step(new._replace(world=new.world._replace(age=age)), second)
        both = torch.stack([before["episode/return"], after["episode/return"]])
        return both[1], (both, new.world.last_return)

    age = torch.tensor([0, 197, 0, 0])
    slopes, (both, last) = torch.func.grad(returns, has_aux=True)(state.numbers, age)
    assert both[0].isnan() and both[1] == last[1] < 0
    assert slopes["lr"] != 0 and all(slope.isfinite() for slope in slopes.values())


def test_the_halves_say_what_they_lack():
    trainer = small("a2c", env=lambda: Cue(action="masked"))
    state, rng = trainer.init(0), np.random.default_rng(0)
    seen, flags = np.zeros((4, 3)), np.ones(4, bool)
    with pytest.raises(purerl.PurerlError, match="needs a tensor environment"):
        trainer.step(state, trainer.noise(rng))
    with pytest.raises(purerl.PurerlError, match="has action masks"):
        trainer.act(state, seen, flags, trainer.act_noise(rng))
    only_last = np.tile([0, 0, 0, 1], (4, 1))
    state, action, decision = trainer.act(state, seen, flags, trainer.act_noise(rng), only_last)
    assert action.tolist() == [3] * 4
    row = trainer.transition(decision, seen, np.ones(4), flags, ~flags, only_last)
    with pytest.raises(purerl.PurerlError, match="rollout_steps=6"):
        trainer.learn(state, purerl.stack([row]), trainer.learn_noise(rng))
    assert trainer.learn(state, purerl.stack([row] * 6), trainer.learn_noise(rng))[0].updates == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_update_passes_through_plain_torch_compile(name):
    trainer = small(name)
    (noise,) = noises(trainer, 1)
    state, rollout = trainer.collect(trainer.init(0), noise["act"])
    state, first = trainer.remember(state, rollout)[0], tree_index(noise["learn"], 0)
    batch = trainer.batch(state, rollout, trainer.prepare(state, rollout), first["batch"])
    torch.compiler.reset()  # Else the other case's shapes would make these dynamic.
    compiled = torch.compile(trainer.update, fullgraph=True, backend="aot_eager")
    arguments = state, batch, first["update"]
    assert_trees_close(compiled(*arguments), trainer.update(*arguments))


class Mine(purerl.A2C):
    pass


@pytest.mark.slow
@pytest.mark.thorough
def test_bench_times_each_kernel_of_a_users_algorithm(capsys):
    settings = ["algo=tests.trainer.test_trainer:Mine", "net.hidden=[]", "env.backend=gymnasium"]
    main(["bench", *settings, "--json"])
    results = json.loads(capsys.readouterr().out)
    assert list(results) == ["update", "prepare", "act"]
    for figures in results.values():
        assert min(figures[key] for key in ("eager", "torch", "native", "gflops")) > 0
        assert figures["largest_difference"] < 1e-4


def test_bench_without_a_compiler_times_eager_populations(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    main(["bench", "--members", "1", "3", "algo=sac", "net.hidden=[5]"])
    out, err = capsys.readouterr()
    rows = [line.split() for line in out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [[k, n] for k in ("update", "act") for n in "13"]
    assert rows[0][3:5] == ["-", "-"] and "no C++ compiler" in err
