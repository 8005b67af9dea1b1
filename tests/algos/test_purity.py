import numpy as np
import pytest
import torch

import purerl
from purerl.core.trees import named_leaves, tree_index, tree_map
from tests.helpers import assert_trees_close, collected, update_arguments

DEMOS = [
    purerl.Episode(
        np.ones((4, 3)), {"push": np.zeros((3, 1)), "pick": np.ones(3, int)}, terminated=True
    )
]
MIXED = {
    "id": "tests.tasks:Cue",
    "kwargs": {"action": "mixed", "delay": 2, "ragged": True},
    "num_envs": 3,
}
EVERYTHING = {
    "env": MIXED,
    "net": {"hidden": [8], "memory": 4, "sequence_length": 3, "burn_in": 1},
    "normalize": {"observations": True, "rewards": True},
    "rewards": {"curiosity": {}, "rnd": {}, "gail": {"demos": DEMOS, "vail": True}},
    "cloning": {"demos": DEMOS, "batch_size": 6},
}


@pytest.mark.parametrize("name", ["ppo", "a2c", "sac"])
@pytest.mark.parametrize("shared", [False, True])
def test_an_update_changes_no_argument_keeps_the_states_form_and_trains_every_network(
    tmp_path, name, shared
):
    settings = EVERYTHING | {"net": EVERYTHING["net"] | {"shared": shared}}
    learner = collected(tmp_path, algo={"name": name, "rollout_steps": 6}, **settings)
    arguments = update_arguments(learner)
    before, generator = tree_map(torch.clone, arguments), torch.get_rng_state()
    state, _ = learner.trainer.agent.update(*arguments)
    assert_trees_close(arguments, before, rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state())
    forms = [
        {name: (leaf.shape, leaf.dtype) for name, leaf in named_leaves(s).items()}
        for s in (state, before[0])
    ]
    assert forms[0] == forms[1]
    old, new = named_leaves(before[0].params), named_leaves(state.params)
    assert [name for name in old if torch.equal(old[name], new[name])] == []


@pytest.mark.parametrize("shared", [False, True])
def test_a_stored_sequence_gives_the_probabilities_of_acting_step_by_step(tmp_path, shared):
    learner = collected(
        tmp_path,
        algo={"rollout_steps": 11},
        env=MIXED,
        net={"hidden": [8], "memory": 4, "shared": shared},
    )
    state, batch, *_ = update_arguments(learner)
    nets, memory = learner.trainer.agent.nets, learner.trainer.agent.nets.new_memory(3)
    assert batch.start[1:].any()
    for t in range(11):
        memory = tree_map(lambda m, t=t: m * ~batch.start[t, :, None], memory)
        view = nets.look(state.params, state, tree_index(batch.observation, t), None, memory)
        torch.testing.assert_close(
            nets.policy(state.params, view).log_prob(batch.action[t]), batch.target("log_prob")[t]
        )
        torch.testing.assert_close(nets.value(state.params, view), batch.target("value")[t])
        memory = nets.remember(state.params, view)
    carried = tree_index(learner.state.acting.memory, 0)
    assert_trees_close(carried, {name: memory[name] for name in carried})


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_what_holes_hold_changes_nothing(tmp_path, name):
    learner = collected(tmp_path, algo={"name": name, "rollout_steps": 6}, **EVERYTHING)
    rollout = learner.rollouts[0]
    rollout.valid[2, 1] = rollout.valid[4:, 0] = False

    def results():
        arguments = update_arguments(learner)
        return learner.trainer.agent.update(*arguments), learner.trainer.agent.prepare(
            *arguments[:2], arguments[-1]
        ).tracked

    before = results()
    for array in (*rollout.observation, *rollout.next_observation, rollout.reward):
        array[~rollout.valid] = 7
    assert_trees_close(results(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "memory"), [("ppo", 0), ("a2c", 4), ("sac", 0)])
def test_the_pure_functions_pass_through_plain_torch_compile(tmp_path, name, memory):
    learner = collected(
        tmp_path,
        algo={"name": name, "rollout_steps": 4},
        env=MIXED,
        net={"hidden": [8], "memory": memory},
    )
    agent, (state, batch, demos, noise, numbers) = learner.trainer.agent, update_arguments(learner)
    acting = (
        state,
        tree_index(batch.observation, 0),
        None,
        agent.nets.new_memory(3),
        tree_index(learner.actor.noise.device, (0, 0)),
        numbers,
    )
    calls = [
        (agent.act, acting),
        (agent.prepare, (state, batch, numbers)),
        (agent.update, (state, batch, demos, noise, numbers)),
    ]
    torch.compiler.reset()
    for function, arguments in calls:
        # One case goes through to native code; tracing is where the others could differ.
        compiled = torch.compile(
            function, fullgraph=True, backend="inductor" if name == "ppo" else "aot_eager"
        )
        assert_trees_close(compiled(*arguments), function(*arguments), atol=1e-5, rtol=1e-4)
