import numpy as np
import pytest
import torch

import purerl
from tests import modules
from tests.helpers import SMALL_NET
from tests.tasks import Cue

PPO = {"lr": 0.01, "rollout_steps": 16}
SAC = {
    "name": "sac",
    "lr": 0.01,
    "warmup_steps": 128,
    "updates_per_step": 0.125,
    "batch_size": 64,
    "alpha": 0.1,
}
SCORED = {"eval": {"episodes": 20, "every": 10**9}, "total_steps": 1024}


def test_tied_frozen_and_loose_weights_and_flags_are_respected(train):
    net = SMALL_NET | {"encoder": "tests.modules:Particular"}
    run = train(PPO, Cue, net=net, **SCORED)
    before = purerl.load(train(PPO | {"lr": 0}, Cue, net=net, total_steps=1).dir).params["actor"]
    policy = purerl.load(run.dir)
    after = policy.params["actor"]
    changed = {
        name.removeprefix("encoder.module.")
        for name in after
        if not torch.equal(after[name], before[name])
    }
    assert {"first.weight", "second.bias"} <= changed
    assert not changed & {"fixed.weight", "shift", "calm.0.running_mean"}
    assert "encoder.module.second.weight" not in after
    assert "encoder.module.shift" in after
    assert (after["encoder.module.fixed.weight"] == 0.1).all()
    assert len({policy.value(np.float32([1, 1, 0])) for _ in range(3)}) == 1
    assert run.score == purerl.evaluate(run.dir)["return_mean"] == 1


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("WithDropout", "holds Dropout"),
        ("WithBatchNorm", "holds BatchNorm1d"),
        ("Noisy", "draws random numbers"),
    ],
)
def test_layers_that_would_make_acting_unrepeatable_are_refused_by_name(train, module, message):
    with pytest.raises(purerl.PurerlError, match=message):
        train(PPO, Cue, net={"encoder": getattr(modules, module)})


@pytest.mark.parametrize("algo", [PPO, SAC])
@pytest.mark.parametrize("module", [modules.WithLSTM, modules.Branching])
def test_a_module_that_breaks_vmap_trains_eagerly_and_says_why(train, capsys, algo, module):
    run = train(algo, Cue, net=SMALL_NET | {"encoder": module}, compile="auto", **SCORED)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "eagerly" in line]
    assert module.__name__ in line
    assert (run.summary["compiled"], run.score) == (False, 1)
    untrained = train(algo | {"lr": 0}, Cue, net=SMALL_NET | {"encoder": module}, total_steps=1)
    before, after = (purerl.load(each.dir).params["actor"] for each in (untrained, run))
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_such_a_module_also_trains_in_a_population(tmp_path):
    trials = [{"seed": seed} for seed in range(4)]
    runs = purerl.train_many(
        trials, algo=PPO, env=Cue, net={"encoder": modules.Branching}, **SCORED
    )
    assert [run.score for run in runs] == [1] * 4


@pytest.mark.parametrize("algo", [PPO, SAC])
def test_a_whole_actor_and_critic_learn(train, algo):
    env = {"id": Cue, "kwargs": {"action": "mixed"}}
    run = train(algo, env, net={"actor": modules.Whole, "critic": "tests.modules:Whole"}, **SCORED)
    assert run.score == 1
    assert "module.2.weight" in purerl.load(run.dir).params["critic"]


def test_a_wrong_output_shape_is_explained(train):
    with pytest.raises(purerl.PurerlError, match=r"shape \[batch, 3\].*returned \[2, 8\]"):
        train(PPO, Cue, net={"actor": lambda space, *_: modules.Plain(space)})
