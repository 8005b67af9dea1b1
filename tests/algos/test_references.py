"""One update of each algorithm against an independent implementation."""

import copy

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch import nn
from torch.testing import assert_close

from purerl.core.trees import tree_index, tree_map
from tests.helpers import collected, update_arguments

SB3_NAMES = {
    "actor": {"mlp.": "mlp_extractor.policy_net.", "head.": "action_net."},
    "critic": {"mlp.": "mlp_extractor.value_net.", "head.": "value_net."},
}


def as_sb3(params):
    return {
        next(
            (new + name.removeprefix(old) for old, new in names.items() if name.startswith(old)),
            name,
        ): value
        for network, names in SB3_NAMES.items()
        for name, value in params[network].items()
    }


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_updates_equal_stable_baselines3s(tmp_path, name, env):
    algo = {"name": name, "lr": 0.003, "rollout_steps": 64, "entropy_coef": 0.01}
    algo |= {"gae_lambda": 0.95} if name == "ppo" else {}
    learner = collected(tmp_path, algo=algo, env={"id": env, "num_envs": 2})
    state, batch, *rest = update_arguments(learner)
    # Over several passes the ratio leaves 1, so the clip takes effect.
    passes = {"n_epochs": 6, "batch_size": 128} if name == "ppo" else {}
    model = getattr(stable_baselines3, name.upper())(
        "MlpPolicy",
        make_vec_env(env, 2),
        learning_rate=0.003,
        n_steps=64,
        ent_coef=0.01,
        device="cpu",
        **passes,
    )
    model.set_logger(Logger(None, []))
    model.policy.load_state_dict(as_sb3(state.params))
    with torch.no_grad():
        for t in range(64):
            observation, action = batch.observation[0][t], batch.action[t]
            value, log_prob, _ = model.policy.evaluate_actions(
                observation, action[:, 0] if env == "CartPole-v1" else action
            )
            model.rollout_buffer.add(
                *(x.numpy() for x in (observation, action, batch.reward[t], batch.start[t])),
                value,
                log_prob,
            )
        last_value = model.policy.predict_values(batch.next_observation[0][-1])
    model.rollout_buffer.compute_returns_and_advantage(last_value, batch.terminated[-1].numpy())
    assert_close(
        batch.target("advantage"),
        torch.from_numpy(model.rollout_buffer.advantages),
        atol=1e-4,
        rtol=1e-5,
    )

    model.train()
    for _ in range(passes.get("n_epochs", 1)):
        state, metrics = learner.trainer.agent.update(state, batch, *rest)
    assert_close(as_sb3(state.params), dict(model.policy.state_dict()), atol=2e-5, rtol=0)
    assert name == "a2c" or metrics["train/clip_fraction"] > 0


def sequential(weights):
    layers = [nn.Linear(*weights[f"{name}.weight"].shape[::-1]) for name in ("mlp.0", "head")]
    for layer, name in zip(layers, ("mlp.0", "head"), strict=True):
        layer.load_state_dict({key: weights[f"{name}.{key}"] for key in ("weight", "bias")})
    return nn.Sequential(layers[0], nn.ReLU(), layers[1])


class PlainSAC:
    """SAC for one continuous component and one masked branch, with modules and `torch.optim`."""

    def __init__(self, params):
        self.actor, self.critics = (
            sequential(params["actor"]),
            nn.ModuleList(sequential(tree_index(params["critic"], k)) for k in range(2)),
        )
        self.targets, self.log_alpha = (
            copy.deepcopy(self.critics),
            nn.Parameter(params["log_alpha"].clone()),
        )
        groups = (self.critics.parameters(), self.actor.parameters(), [self.log_alpha])
        self.optimizers = [
            torch.optim.Adam(group, rate)
            for group, rate in zip(groups, (0.02, 0.01, 0.03), strict=True)
        ]

    def soft_value(self, critics, observation, mask, noise):
        mean, log_std, logits = self.actor(observation).split([1, 1, 2], -1)
        normal, choice = (
            torch.distributions.Normal(mean, log_std.exp()),
            torch.distributions.Categorical(logits=logits.masked_fill(~mask, -np.inf)),
        )
        raw = mean + log_std.exp() * noise
        log_prob = (normal.log_prob(raw) - (1 - raw.tanh() ** 2).log()).sum(-1)
        entropies = torch.stack([-log_prob, choice.entropy()], -1)
        q = torch.minimum(
            *(
                (critic(torch.cat([observation, raw.tanh()], -1)) * choice.probs).sum(-1)
                for critic in critics
            )
        )
        return q + entropies @ self.log_alpha.exp().detach(), entropies.detach()

    def step(self, index, loss):
        self.optimizers[index].zero_grad()
        loss.backward()
        self.optimizers[index].step()

    def update(self, batch, noise):
        (observation,), (after,) = batch.observation, batch.next_observation
        with torch.no_grad():
            target = (
                batch.reward
                + 0.9
                * ~batch.terminated
                * self.soft_value(self.targets, after, batch.next_mask, noise["next_action"])[0]
            )
        inputs, chosen = (
            torch.cat([observation, batch.action[..., :1]], -1),
            batch.action[..., 1:].long(),
        )
        self.step(
            0,
            sum(
                0.5 * (critic(inputs).gather(-1, chosen)[..., 0] - target).square().mean()
                for critic in self.critics
            ),
        )
        value, entropies = self.soft_value(self.critics, observation, batch.mask, noise["action"])
        self.step(1, -value.mean())
        wanted = torch.stack([-torch.ones_like(value), 0.2 * batch.mask.sum(-1).log()], -1)
        self.step(2, (self.log_alpha * (entropies - wanted)).sum(-1).mean())
        with torch.no_grad():
            for target, online in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                target.lerp_(online, 0.1)


def test_sac_equals_plain_modules_and_torch_optim(tmp_path):
    algo = {
        "name": "sac",
        "rollout_steps": 8,
        "lr": 0.01,
        "critic_lr": 0.02,
        "alpha_lr": 0.03,
        "gamma": 0.9,
        "tau": 0.1,
        "alpha": 0.5,
    }
    env = {"id": "tests.tasks:Cue", "kwargs": {"action": "mixed", "delay": 1, "ragged": True}}
    learner = collected(tmp_path, algo=algo, env=env, net={"hidden": [16]})
    state, batch, demos, noise, numbers = update_arguments(learner)
    mask, next_mask = torch.stack(
        [
            torch.ones(2, 8, 8),
            torch.randint(2, (2, 8, 8), generator=torch.Generator().manual_seed(0)),
        ],
        -1,
    ).bool()
    batch, plain = batch._replace(mask=mask, next_mask=next_mask), PlainSAC(state.params)
    for _ in range(3):
        plain.update(batch, noise["algo"])
        state, _ = learner.trainer.agent.update(state, batch, demos, noise, numbers)
    pairs = [(state.params["actor"], plain.actor)]
    for k in range(2):
        pairs += [
            (tree_index(state.params["critic"], k), plain.critics[k]),
            (tree_index(state.target["critic"], k), plain.targets[k]),
        ]
    for ours, theirs in pairs:
        assert_close(sequential(ours).state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
    assert_close(state.params["log_alpha"], plain.log_alpha.detach())


@pytest.mark.parametrize("memory", [0, 4])
def test_vmap_over_critics_equals_a_loop(tmp_path, memory):
    algo = {
        "name": "sac",
        "rollout_steps": 4,
        "num_critics": 5,
        "target_critics": 2,
        "critic_layer_norm": True,
        "critic_loss": "huber",
    }
    learner = collected(
        tmp_path, algo=algo, env={"id": "Pendulum-v1"}, net={"hidden": [8], "memory": memory}
    )
    arguments = update_arguments(learner)
    mapped = learner.trainer.agent.update(*arguments)
    learner.trainer.agent.nets.vmap_obstacle = "the test wants a loop"
    tree_map(
        lambda a, b: assert_close(a, b, atol=1e-5, rtol=1e-4),
        mapped,
        learner.trainer.agent.update(*arguments),
    )
    assert len(mapped[0].params["critic"]["head.bias"].unique()) == 5
