"""Algorithms that supply their own networks: the manual's DQN, and one with batch norm."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purerl
from purerl.algos.gradients import gradient_step
from purerl.core.optimizers import Adam
from purerl.core.statistics import masked_mean
from purerl.core.trees import named_leaves, stack, tree_index, tree_map
from purerl.nets.batch_norm import BatchNorm
from purerl.nets.config import Network
from purerl.nets.encoders import mlp
from tests import modules
from tests.algos.batches import arguments_of
from tests.algos.td3_of_0_3_0 import TD3
from tests.tasks import Cue

PAGE = (Path(__file__).parents[2] / "docs/own-algorithm.md").read_text()
MANUAL = {"__name__": __name__}
exec(re.search(r"# file: dqn.py\n(.*?)```", PAGE, re.DOTALL)[1], MANUAL)
DQN = MANUAL["DQN"]
QUICK = {"lr": 0.01, "warmup_steps": 128, "updates_per_step": 0.25, "batch_size": 64}
SCORED = {"eval": {"episodes": 20, "every": 10**9}, "total_steps": 1024}
CASES = {
    "masks": ({"action": "masked"}, {}),
    "images": ({"observation": "image"}, {"cnn_features": 16}),
    "memory": ({"delay": 1}, {"memory": 8, "sequence_length": 2, "burn_in": 1}),
    "encoder": ({}, {"encoder": modules.Plain}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_algorithm_with_only_a_q_network_learns_loads_and_exports(train, case):
    kwargs, net = CASES[case]
    algo, env, net = DQN(**QUICK, tau=0.1), {"id": Cue, "kwargs": kwargs}, net | {"hidden": [16]}
    run = train(algo, env, net=net, normalize={"observations": True}, **SCORED)
    assert run.score == 1
    policy = purerl.load(run.dir, algo=algo)
    assert list(policy.params) == ["q"]
    observation, info = Cue(**kwargs).reset(seed=0)
    assert policy.value(observation, mask=info.get("action_mask")) == pytest.approx(1, abs=0.2)
    purerl.export(run.dir, "policy.onnx", algo=algo)  # It compares the file with the policy.


DEMOS = [purerl.Episode(np.ones((2, 3)), np.zeros(1, int))]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cloning": {"demos": DEMOS}}, "cloning trains the network called actor, and .*DQN has"),
        ({"net": {"actor": modules.Whole}}, r"net\.actor .*this algorithm has q"),
        ({"net": {"hidden": [1e7, 1e7]}}, r"GB for net\.hidden"),
    ],
)
def test_what_cannot_work_is_refused_by_name(train, settings, message):
    with pytest.raises(purerl.PurerlError, match=message):
        train(DQN(), Cue, total_steps=1, **settings)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_torchs_training_layers_are_refused_with_the_fix(train, layer):
    class Refused(DQN):
        def networks(self, spec, streams):
            return {"q": Network(3, head=lambda *_: nn.Sequential(nn.Linear(64, 4), layer))}

    with pytest.raises(purerl.PurerlError, match=r"q holds .*batch_norm\.BatchNorm"):
        train(Refused(), Cue, total_steps=1)


def normalized(widths, activation):
    return nn.Sequential(BatchNorm(widths[0]), mlp(widths, activation))


class Normalized(purerl.OffPolicy):
    """An actor and two critics with batch norm, for tasks of one step."""

    def networks(self, spec, streams):
        critic = Network(streams, normalized, action_size=1, copies=2, acts=False)
        return {"actor": Network(1, normalized, hidden=(8,)), "critic": critic}

    def init(self, nets, state):
        return state._replace(optimizer={"all": Adam().init(state.params)})

    def value(self, nets, state, view):
        return nets.q_values(state.params, view, nets.policy(state.params, view).mode()).amin(0)

    def update(self, nets, state, batch, noise, numbers):
        def loss(params):
            view = nets.view(params, state, batch)
            output, of_actor = nets.apply_training("actor", params, view)
            q, of_critic = nets.apply_training("critic", params, view, batch.action)
            gain = nets.distribution(params, output, view.mask).log_prob(batch.action)
            error = (q - batch.reward).square().sum((0, -1)) - gain * batch.reward[..., 0]
            return masked_mean(error, batch.valid), of_actor | of_critic

        new, buffers = gradient_step(loss, state, Adam(), "all", lr=numbers["lr"])
        return new._replace(frozen=state.frozen | buffers), {}


def test_batch_norm_equals_torchs():
    ours, theirs = BatchNorm(3, 0.01, 1e-3), nn.BatchNorm1d(3, 1e-3, 0.01)
    for training in (True, True, False):
        inputs = 2 + 3 * torch.randn(2, 5, 3)
        found = ours.train(training)(inputs).flatten(0, 1)
        assert_close(found, theirs.train(training)(inputs.flatten(0, 1)))
        assert_close(list(ours.buffers()), [theirs.running_mean, theirs.running_var])


@pytest.mark.parametrize("net", [{}, {"memory": 4}, {"memory": 4, "shared": True}], ids=str)
def test_running_statistics_move_in_updates_only_and_also_under_vmap(net):
    members = [arguments_of(Normalized(), "continuous", seed, net=net) for seed in (0, 1)]
    agent, (state, batch, _, numbers) = members[0]
    before = tree_map(torch.clone, state)

    def update(state, batch, noise, numbers):
        return agent.update(state, batch, {}, noise, numbers)[0]

    def act(rows):
        memory = agent.nets.new_memory(rows, acting=True)
        seen = tree_index(batch.observation, (0, slice(rows)))
        return agent.act(state, seen, None, memory, None, numbers)[0]

    assert_close(act(1), act(3)[:1])  # No row depends on another.
    looped = stack([update(*given) for _, given in members])
    assert_close(named_leaves(state), named_leaves(before), rtol=0, atol=0)
    old, new = named_leaves(state.frozen), named_leaves(tree_index(looped.frozen, 0))
    assert len(old) >= 4 and not any(torch.equal(old[name], new[name]) for name in old)

    # torch.vmap takes no None, so it gets the leaves.
    stacked = stack([given for _, given in members])
    mapped = torch.vmap(lambda row: update(*tree_map(lambda x: x[row], stacked)).frozen)
    assert_close(named_leaves(mapped(torch.arange(2))), named_leaves(looped.frozen))


@pytest.mark.parametrize("mode", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_algorithm_with_batch_norm_learns_and_its_statistics_are_saved(train, mode):
    algo, env = Normalized(**QUICK), {"id": Cue, "kwargs": {"action": "continuous"}}
    run = train(algo, env, net={"hidden": [16]}, compile=mode, **SCORED)
    assert run.score == 1
    saved = purerl.load(run.dir, algo=algo).params
    assert saved["critic"]["mlp.0.running_var"].shape == (2, 4)
    assert all((saved[name]["mlp.0.running_var"] != 1).all() for name in ("actor", "critic"))
    purerl.export(run.dir, "policy.onnx", algo=algo)


@pytest.mark.slow
def test_batch_norm_passes_through_plain_torch_compile():
    agent, (state, batch, noise, numbers) = arguments_of(Normalized(), "continuous")
    compiled = torch.compile(agent.update, fullgraph=True, backend="aot_eager")
    found, wanted = (f(state, batch, {}, noise, numbers)[0] for f in (compiled, agent.update))
    assert_close(named_leaves(found.frozen), named_leaves(wanted.frozen))


def test_the_memories_of_two_acting_networks_are_exported_as_one(train):
    class Twins(DQN):
        def networks(self, spec, streams):
            return {"idle": Network(1, acts=False), "q": Network(3), "more": Network(3, copies=2)}

    run = train(Twins(), Cue, net={"memory": 4}, total_steps=1)
    assert "[batch, 24]" in str(purerl.export(run.dir, "policy.onnx", algo=Twins()))


def test_the_td3_of_0_3_0_still_learns(train):
    env = {"id": Cue, "kwargs": {"action": "continuous"}}
    assert train(TD3(**QUICK), env, net={"hidden": [16]}, **SCORED).score == 1
