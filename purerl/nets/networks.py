"""An algorithm's networks as functions of a parameter pytree.

    view = nets.view(params, state, batch)
    policy, value = nets.policy(params, view), nets.value(params, view)

A view holds the normalised observations, their masks and the memory that leads up to them, so an
algorithm reads the same with or without images, masks, memory or a shared trunk.
"""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purerl.core.distributions import ActionDistribution, Categorical, Gaussian, SquashedGaussian
from purerl.core.errors import PurerlError, suggestion
from purerl.core.generators import seeded
from purerl.core.spec import Spec
from purerl.core.state import Batch, Memory, Observation, State
from purerl.core.trees import Params, map_over, stack, tree_map
from purerl.nets.config import Heads, Net, Network
from purerl.nets.encoders import Encoder
from purerl.nets.inputs import Inputs
from purerl.nets.lstm import History
from purerl.nets.modules import Weights, apply, holding, initializing, weights_of
from purerl.nets.purity import random_observations, require_no_training_layers, require_repeatable
from purerl.nets.towers import Tower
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


def with_trunk(networks: dict[str, Network], net: Net, inputs: Inputs) -> dict[str, Network]:
    """The networks as they are built: under them a `trunk`, if they share one."""
    wanted = bool(inputs.layouts()) and not (net.actor or net.critic)
    if len(networks) == 1 or not (wanted if net.shared is None else net.shared):
        return networks
    if any(each.body or each.hidden is not None for each in networks.values()):
        return {"trunk": Network(0, hidden=())} | networks  # Their MLPs differ, so stay apart.
    trunk = Network(0, layer_norm=any(each.layer_norm for each in networks.values()))
    return {"trunk": trunk} | {name: each._replace(hidden=()) for name, each in networks.items()}


class Networks:
    def __init__(
        self, spec: Spec, net: Net, heads: Heads, networks: dict[str, Network], streams: int
    ) -> None:
        self.spec, self.net, self.heads, self.streams = spec, net, heads, streams
        self.inputs = Inputs(spec, net.image_layout, net.images_by_shape)
        self._whole = {k: code for k in ("actor", "critic") if (code := getattr(net, k))}
        if self._whole and (net.shared or net.memory or self._whole.keys() - networks.keys()):
            raise PurerlError(
                "net.actor and net.critic replace a whole network of that name (this algorithm has "
                f"{' and '.join(networks)}), and cannot be combined with net.shared or net.memory. "
                "Give your module as net.encoder instead."
            )
        if "trunk" in networks:
            raise PurerlError("The name trunk is kept for what net.shared builds. Choose another.")
        self.networks = with_trunk(networks, net, self.inputs)
        self.shared = "trunk" in self.networks
        self._held: dict[str, tuple[Params, nn.Module]] = {}
        with initializing(0):
            self.modules = {name: towers[0] for name, towers in self._build().items()}
            own = _user_modules(self.modules.values())
            self.vmap_obstacle = next(filter(None, (each.vmap_obstacle() for each in own)), None)
            self._copyable = all(each.survives_copying() for each in own)
        self._training = {
            name: tower.split_off_training_mode()
            for name, tower in self.modules.items()
            if isinstance(tower, Tower) and (self.networks[name].body or self.networks[name].head)
        }
        self._tied = bool(own or self._training)
        self.memory_widths = {
            name: 2 * net.memory * (each.copies or 1)
            for name, each in sorted(self.networks.items(), key=lambda pair: not pair[1].acts)
            if net.memory and (name == "trunk" or not self.shared)
        }
        """Those that acting needs come first."""

    def require_pure(self) -> None:
        """Refuse a module that is not a function of its input and weights, or has no gradient."""
        own = twins = _user_modules(self.modules.values())
        if any(each.drew_outside_torch for each in own):
            with initializing(0), seeded(1):
                torch.default_generator.manual_seed(0)
                twins = _user_modules(towers[0] for towers in self._build().values())
        with initializing(0):
            for module, twin in zip(own, twins, strict=True):
                module.require_pure(twin)
            for name in self._training:
                self._require_pure_tower(name)

    def init(self, seed: int) -> tuple[Params, Params]:
        """Fresh trained and frozen weights. An ensemble's are stacked along a first axis."""
        params, frozen = {}, {}
        with initializing(seed):
            for name, towers in self._build(ensembles=True).items():
                weights, stacked = [*map(weights_of, towers)], self.networks[name].copies
                params[name], frozen[name] = stack(weights) if stacked else weights[0]
            if "actor" in params and self.spec.continuous and not self.heads.state_dependent_std:
                params["actor"][LOG_STD] = torch.zeros(self.spec.continuous)
        return params, frozen

    def ready_to_act(self, state: State) -> "Networks":
        """A copy that acts faster with this very state: swapping weights in is half of a call."""
        nets = copy.copy(self)
        nets._held = {
            name: (state.params[name], holding(module, state.params[name] | state.frozen[name]))
            for name, module in self.modules.items()
            if self._copyable and self.networks[name].acts and not self.networks[name].copies
        }
        return nets

    def new_memory(self, *leading: int, acting: bool = False) -> Memory:
        """Empty memories: all, or only those that `acting` needs."""
        return {
            name: torch.zeros(*leading, width, dtype=torch.float32)
            for name, width in self.memory_widths.items()
            if self.networks[name].acts or not acting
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
        output, _ = self._run("trunk", params, view, only_memory=True)
        if not self.net.memory:
            return view._replace(inputs=output)
        return view._replace(inputs=output[..., : self.net.memory], trunk_memory=output)

    def view(self, params: Params, state: State, batch: Batch) -> View:
        advance = batch.valid if batch.burn_in is None else batch.valid | batch.burn_in
        history = History(batch.start, advance)
        return self.look(params, state, batch.observation, batch.mask, batch.memory, history)

    def next_view(self, params: Params, state: State, batch: Batch) -> View:
        """A view of each transition's next observation, remembering all that led to it."""
        memory = self.remember(params, self.view(params, state, batch)) if self.net.memory else None
        return self.look(params, state, batch.next_observation, batch.next_mask, memory)

    def remember(self, params: Params, view: View, *, acting: bool = False) -> Memory:
        """Each network's memory after each step of the view."""
        if view.trunk_memory is not None:
            return {"trunk": view.trunk_memory}
        memory = {}
        for name in self.memory_widths:
            if (network := self.networks[name]).acts or not acting:
                after, _ = self._run(name, params, view, only_memory=True)
                memory[name] = after.movedim(0, -2).flatten(-2) if network.copies else after
        return memory

    def apply(self, name: str, params: Params, view: View, action: Tensor | None = None) -> Tensor:
        """A network's output in eval mode: `[..., outputs]`, or `[copies, ..., outputs]`."""
        return self._run(name, params, view, action)[0]

    def apply_training(
        self, name: str, params: Params, view: View, action: Tensor | None = None
    ) -> tuple[Tensor, Params]:
        """Its output in training mode, and its new buffers as `{name: ...}`, for `state.frozen`."""
        output, buffers = self._run(name, params, view, action, training=name in self._training)
        return output, {name: view.frozen[name] | buffers}

    def policy(self, params: Params, view: View) -> ActionDistribution:
        return self.distribution(params, self.apply("actor", params, view), view.mask)

    def distribution(
        self, params: Params, output: Tensor, mask: Tensor | None
    ) -> ActionDistribution:
        """The policy that an output of the actor stands for."""
        size, branches = self.spec.continuous, self.spec.branches
        logits_from = output.shape[-1] - self.spec.choices
        discrete = Categorical.of(output[..., logits_from:], branches, mask) if branches else None
        if not size:
            return ActionDistribution(None, discrete)
        if self.heads.state_dependent_std:
            log_std = output[..., size:logits_from].clamp(*LOG_STD_RANGE)
        else:
            log_std = params["actor"][LOG_STD]
        base = Gaussian(output[..., :size], log_std)
        return ActionDistribution(SquashedGaussian(base) if self.heads.squashed else base, discrete)

    def value(self, params: Params, view: View) -> Tensor:
        """`[..., streams]`."""
        return self.apply("critic", params, view)

    def q_values(
        self, params: Params, view: View, continuous: Tensor | None, choices: Tensor | None = None
    ) -> Tensor:
        """Every critic's action value: `[critics, ..., streams]`.

        continuous: `[..., C]`. choices: `[..., sum(branches)]`, one-hot for the value of an action,
        or probabilities for its expectation. Q is a sum of one head per branch.
        """
        output = self.apply("critic", params, view, continuous)
        if choices is None:
            return output
        by_stream = output.reshape(*output.shape[:-1], self.streams, -1)
        return (by_stream * choices[..., None, :]).sum(-1)

    def _run(
        self,
        name: str,
        params: Params,
        view: View,
        action: Tensor | None = None,
        only_memory: bool = False,
        training: bool = False,
    ) -> tuple[Tensor, Weights]:
        """A network's output or memory and, in training mode, its new buffers."""
        if name not in self.networks:
            raise PurerlError(f"There is no network {name}. {suggestion(name, self.networks)}")
        memory, count = view.memory.get(name), self.networks[name].copies
        if name in self._held and self._held[name][0] is params[name] and not training:
            return self._held[name][1](view.inputs, action, memory, view.history, only_memory), {}

        def run(own: Weights, frozen: Weights, more: Weights) -> Any:
            given = view.inputs, more.get("action"), more.get("memory"), view.history, only_memory
            if not training:
                return apply(self.modules[name], own, frozen, *given, tied=self._tied)[0], {}
            # A layer may write into its buffers.
            return apply(self._training[name], own, tree_map(torch.clone, frozen), *given)

        more = {}
        if memory is not None:
            more["memory"] = memory.unflatten(-1, (count, -1)).movedim(-2, 0) if count else memory
        if action is not None:  # A copy each keeps the gradient at the action one batched matmul.
            more["action"] = action.expand(count, *action.shape) if count else action
        own = {key: value for key, value in params[name].items() if key != LOG_STD}
        loop = self.vmap_obstacle or torch.compiler.is_exporting()  # vmap would fix the batch size.
        mapped = map_over(run, count, vmap=not loop) if count else run
        return mapped(own, view.frozen[name], more)  # type: ignore[no-any-return]

    def _build(self, ensembles: bool = False) -> dict[str, list[Tower | UserModule]]:
        """Each network's module, or with `ensembles` one for each of its copies."""
        spec, net, inputs = self.spec, self.net, self.inputs

        def tower(whole: Any, network: Network) -> Tower | UserModule:
            if whole:
                return UserModule(whole, spec, inputs, network.outputs, network.action_size)
            if "trunk" in built:
                return Tower(built["trunk"][0].features, network, net, self.heads)
            encoder = UserModule(net.encoder, spec, inputs) if net.encoder else Encoder(inputs, net)
            return Tower(encoder, network, net, self.heads)

        built: dict[str, list[Tower | UserModule]] = {}
        for name, network in self.networks.items():
            count = max(1, network.copies * ensembles)
            built[name] = [tower(self._whole.get(name), network) for _ in range(count)]
        return built

    def _require_pure_tower(self, name: str) -> None:
        tower, size = self.modules[name], self.networks[name].action_size
        fix = "Remove it, or use purerl.nets.batch_norm.BatchNorm."
        require_no_training_layers(f"The network {name}", self._training[name], fix)
        seen = self.inputs.scaled(random_observations(self.spec, 2))
        below = torch.randn(2, self.modules["trunk"].features) if self.shared else seen
        given = below, torch.randn(2, size) if size else None, None, None, False
        require_repeatable(f"The network {name}", tower, lambda *w: apply(tower, *w, *given)[0])


def _user_modules(towers: Iterable[nn.Module]) -> list[UserModule]:
    return [each for tower in towers for each in tower.modules() if isinstance(each, UserModule)]
