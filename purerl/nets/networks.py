"""Actor and critic as functions of a parameter pytree.

    view = nets.view(params, state, batch)
    policy, value = nets.policy(params, view), nets.value(params, view)

A view holds the normalised observations, their masks and the memory that leads up to them, so an
algorithm reads the same with or without images, masks, memory or a shared trunk.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purerl.core.distributions import ActionDistribution, Categorical, Gaussian, SquashedGaussian
from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.core.state import Batch, Memory, Observation, State
from purerl.core.trees import Params, map_over, tree_stack
from purerl.nets.config import Heads, Net
from purerl.nets.inputs import Inputs
from purerl.nets.lstm import History
from purerl.nets.modules import apply, holding, initializing, weights_of
from purerl.nets.towers import Tower, UserTower
from purerl.nets.user import UserModule

LOG_STD_RANGE = (-20.0, 2.0)
LOG_STD = "log_std"


class View(NamedTuple):
    inputs: Observation | Tensor
    """Scaled observations, or the shared trunk's features."""
    mask: Tensor | None
    memory: Memory
    history: History | None
    frozen: Params
    trunk_memory: Tensor | None = None


class Networks:
    def __init__(self, spec: Spec, net: Net, heads: Heads, streams: int = 1) -> None:
        self.spec, self.net, self.heads, self.streams = spec, net, heads, streams
        self.inputs = Inputs(spec, net.image_layout, net.images_by_shape)
        whole = net.actor is not None or net.critic is not None
        if whole and (net.shared or net.memory):
            raise PurerlError(
                "net.actor and net.critic replace a whole network, so they cannot be combined "
                "with net.shared or net.memory. Give your module as net.encoder instead."
            )
        self.shared = (
            bool(self.inputs.layouts()) and not whole if net.shared is None else net.shared
        )
        self._tied = bool(net.user_modules())
        self._held: dict[str, tuple[Params, nn.Module]] = {}
        with initializing(0):
            self.modules = self._build()
            layers = (layer for top in self.modules.values() for layer in top.modules())
            own = [layer for layer in layers if isinstance(layer, UserModule)]
            for module in own:
                module.check()
            self.vmap_obstacle = next(filter(None, (each.vmap_obstacle() for each in own)), None)
            self._copyable = all(each.survives_copying() for each in own)
        copies = {"critic": heads.q_critics or 1}
        self.memory_widths = {
            name: 2 * net.memory * copies.get(name, 1)
            for name, module in self.modules.items()
            if module.lstm is not None
        }

    def init(self, seed: int) -> tuple[Params, Params]:
        """Fresh trained and frozen weights. Q critics are stacked along a first axis."""
        with initializing(seed):
            weights = {name: weights_of(module) for name, module in self._build().items()}
            if self.heads.q_critics:
                others = [weights_of(self._critic()) for _ in range(self.heads.q_critics - 1)]
                weights["critic"] = tree_stack([weights["critic"], *others])
        params, frozen = ({name: pair[k] for name, pair in weights.items()} for k in range(2))
        if self.spec.continuous and not self.heads.state_dependent_std:
            params["actor"][LOG_STD] = torch.zeros(self.spec.continuous)
        return params, frozen

    def ready_to_act(self, state: State) -> "Networks":
        """A copy that acts faster with this very state: swapping weights in is half of a call."""
        nets = copy.copy(self)
        nets._held = {
            name: (state.params[name], holding(module, state.params[name] | state.frozen[name]))
            for name, module in self.modules.items()
            if name != "critic" and self._copyable
        }
        return nets

    def new_memory(self, *leading: int, acting: bool = False) -> Memory:
        if acting:
            return {k: v for k, v in self.new_memory(*leading).items() if k != "critic"}
        return {
            name: torch.zeros(*leading, width, dtype=torch.float32)
            for name, width in self.memory_widths.items()
        }

    def look(
        self,
        params: Params,
        state: State,
        observation: Observation,
        mask: Tensor | None,
        memory: Memory | None,
        history: History | None = None,
    ) -> View:
        """A view of raw observations. With no history, each is one step on from its own memory."""
        scaled = self.inputs.scaled(observation, state.tracked.observations)
        view = View(scaled, mask, memory or {}, history, state.frozen)
        if not self.shared:
            return view
        features, trunk_memory = self._run("trunk", params, view)
        return view._replace(inputs=features, trunk_memory=trunk_memory)

    def view(self, params: Params, state: State, batch: Batch) -> View:
        advance = batch.valid if batch.burn_in is None else batch.valid | batch.burn_in
        history = History(batch.start, advance)
        return self.look(params, state, batch.observation, batch.mask, batch.memory, history)

    def next_view(self, params: Params, state: State, batch: Batch) -> View:
        """A view of each transition's next observation, remembering all that led to it."""
        memory = self.remember(params, self.view(params, state, batch)) if self.net.memory else None
        return self.look(params, state, batch.next_observation, batch.next_mask, memory)

    def remember(self, params: Params, view: View, *, critic: bool = True) -> Memory:
        """Each network's memory after each step of the view."""
        memory = {}
        for name in self.memory_widths:
            if name == "trunk":
                memory[name] = view.trunk_memory
            elif name == "critic" and self.heads.q_critics and critic:
                memory[name] = self._each_critic(params, view, None, 1).movedim(0, -2).flatten(-2)
            elif name == "actor" or critic:
                memory[name] = self._run(name, params, view, None, True)[1]
        return memory  # type: ignore[return-value]

    def policy(self, params: Params, view: View) -> ActionDistribution:
        output, _ = self._run("actor", params, view)
        size, logits_from = self.spec.continuous, output.shape[-1] - self.spec.choices
        continuous: Gaussian | SquashedGaussian | None = None
        if size:
            own = not self.heads.state_dependent_std
            log_std = (
                params["actor"][LOG_STD]
                if own
                else output[..., size:logits_from].clamp(*LOG_STD_RANGE)
            )
            gaussian = Gaussian(output[..., :size], log_std)
            continuous = SquashedGaussian(gaussian) if self.heads.squashed else gaussian
        if not self.spec.branches:
            return ActionDistribution(continuous, None)
        discrete = Categorical.of(output[..., logits_from:], self.spec.branches, view.mask)
        return ActionDistribution(continuous, discrete)

    def value(self, params: Params, view: View) -> Tensor:
        """`[..., streams]`."""
        return self._run("critic", params, view)[0]  # type: ignore[no-any-return]

    def q_values(
        self, params: Params, view: View, continuous: Tensor | None, choices: Tensor | None = None
    ) -> Tensor:
        """Every critic's action value: `[critics, ..., streams]`.

        continuous: `[..., C]`. choices: `[..., sum(branches)]`, one-hot for the value of an action,
        or probabilities for its expectation. Q is a sum of one head per branch.
        """
        output = self._each_critic(params, view, continuous, 0)
        if choices is None:
            return output
        by_stream = output.reshape(*output.shape[:-1], self.streams, -1)
        return (by_stream * choices[..., None, :]).sum(-1)

    def _each_critic(self, params: Params, view: View, action: Tensor | None, which: int) -> Tensor:
        """The stacked critics' outputs (0) or memories (1)."""

        def one_critic(own: Params, frozen: Params, memory: Memory, action: Any = None) -> Tensor:
            arguments = (None, True) if which else (action,)
            own_view = view._replace(frozen={"critic": frozen}, memory=memory)
            return self._run("critic", {"critic": own}, own_view, *arguments)[which]  # type: ignore[no-any-return]

        count = self.heads.q_critics
        memory = {
            name: value.unflatten(-1, (count, -1)).movedim(-2, 0)
            for name, value in view.memory.items()
            if name == "critic"
        }
        stacked = [params["critic"], view.frozen["critic"], memory]
        if action is not None:  # A copy each keeps the gradient at the action one batched product.
            stacked.append(action.expand(count, *action.shape))
        return map_over(one_critic, count, vmap=not self.vmap_obstacle)(*stacked)  # type: ignore[no-any-return]

    def _run(self, name: str, params: Params, view: View, *arguments: Any) -> Any:
        given = (view.inputs, view.memory.get(name), view.history, *arguments)
        if name in self._held and self._held[name][0] is params[name]:
            return self._held[name][1](*given)
        trained = {key: value for key, value in params[name].items() if key != LOG_STD}
        return apply(self.modules[name], trained, view.frozen[name], *given, tied=self._tied)

    def _build(self) -> dict[str, Tower | UserTower]:
        spec, net, heads = self.spec, self.net, self.heads
        modules: dict[str, Tower | UserTower] = {}
        self._below: Inputs | int = self.inputs
        if self.shared:
            modules["trunk"] = Tower(
                spec, self.inputs, net, heads, layer_norm=heads.critic_layer_norm
            )
            self._below = modules["trunk"].features
        outputs = spec.continuous * (1 + heads.state_dependent_std) + spec.choices
        modules["actor"] = (
            UserTower(net.actor, spec, self.inputs, outputs)
            if net.actor
            else Tower(spec, self._below, net, heads, outputs, head_gain=0.01)
        )
        return modules | {"critic": self._critic()}

    def _critic(self) -> Tower | UserTower:
        spec, net, heads = self.spec, self.net, self.heads
        action_size = spec.continuous if heads.q_critics else 0
        outputs = self.streams * (max(1, spec.choices) if heads.q_critics else 1)
        if net.critic:
            return UserTower(net.critic, spec, self.inputs, outputs, action_size)
        norm = heads.critic_layer_norm
        return Tower(
            spec, self._below, net, heads, outputs, action_size=action_size, layer_norm=norm
        )
