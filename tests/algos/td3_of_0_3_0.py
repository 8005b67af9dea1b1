"""TD3 as the manual of 0.3.0 shows it, word for word. Users have copies, so never edit it."""

import torch
from torch.func import grad

import purerl
from purerl.core.actions import require_bounds
from purerl.core.noise import Draw
from purerl.core.optimizers import Adam, descend
from purerl.core.settings import Fraction, NonNegative
from purerl.core.statistics import masked_mean
from purerl.core.trees import hard_update, polyak, subtrees
from purerl.nets.config import Heads

ADAM = Adam()
GROUPS = {"critic": ("critic", "trunk"), "actor": ("actor",)}


class TD3(purerl.OffPolicy):
    # These types mark numbers: they arrive as tensors, and may differ within a population.
    tau: Fraction = 0.005
    exploration: NonNegative = 0.1
    smoothing: NonNegative = 0.2
    # Any other field is part of the compiled program.
    policy_delay: int = 2

    def heads(self, spec):
        if spec.branches:
            raise purerl.PurerlError("TD3 takes continuous actions only.")
        require_bounds(spec, "TD3")
        return Heads(hidden=(256, 256), activation="relu", squashed=True, q_critics=2)

    def init(self, nets, state):
        optimizer = {name: ADAM.init(subtrees(state.params, keys)) for name, keys in GROUPS.items()}
        return state._replace(target=state.params, optimizer=optimizer)

    def act(self, nets, state, view, noise, numbers):
        action = nets.policy(state.params, view).mode()
        if noise is None:
            return action
        return (action + numbers["exploration"] * noise["continuous"]).clamp(-1, 1)

    def value(self, nets, state, view):
        action = nets.policy(state.params, view).mode()
        return nets.q_values(state.params, view, action).amin(0)

    def noise(self, spec, time, sequences):
        return {"smoothing": Draw("normal", (time, sequences, spec.continuous))}

    def update(self, nets, state, batch, noise, numbers):
        after = nets.next_view(state.target, state, batch)
        jitter = (numbers["smoothing"] * noise["smoothing"]).clamp(-0.5, 0.5)
        next_action = (nets.policy(state.target, after).mode() + jitter).clamp(-1, 1)
        next_q = nets.q_values(state.target, after, next_action).amin(0)
        target = batch.reward + numbers["gammas"] * torch.where(batch.terminated, 0.0, next_q)

        def critic_loss(params):
            q = nets.q_values(params, nets.view(params, state, batch), batch.action)
            return masked_mean((q - target).square().sum((0, -1)), batch.valid)

        def actor_loss(params):
            view = nets.view(params, state, batch)
            q = nets.q_values(params, view, nets.policy(params, view).mode())[0]
            return -masked_mean((q * numbers["strengths"]).sum(-1), batch.valid)

        loss_before = critic_loss(state.params)
        state = self.step("critic", critic_loss, state, numbers)
        moved = self.step("actor", actor_loss, state, numbers)
        lagging = polyak(target=state.target, online=moved.params, tau=numbers["tau"])
        # A pure function cannot branch on a tensor, so it computes both ways and selects.
        due = state.updates % self.policy_delay == 0
        state = hard_update(target=state, online=moved._replace(target=lagging), when=due)
        return state, {"critic_loss": loss_before}

    def step(self, group, loss, state, numbers):
        own = subtrees(state.params, GROUPS[group])
        gradients = grad(lambda moved: loss(state.params | moved))(own)
        direction, optimizer = ADAM.update(gradients, state.optimizer[group])
        params = state.params | descend(own, direction, numbers["lr"])
        return state._replace(params=params, optimizer=state.optimizer | {group: optimizer})
