"""The inputs and outputs of an exported policy, around the same `Agent.act` as in training."""

import abc

import numpy as np
import torch
from torch import Tensor, nn

from purerl.core.actions import environment_action
from purerl.core.noise import Noise
from purerl.core.spaces import Array
from purerl.core.spec import MASK_KEY
from purerl.core.state import Observation
from purerl.nets.inputs import Input
from purerl.trainer.policy import Policy

UNITY_VERSION = 3.0
Arrays = dict[str, Array]


class Layout(nn.Module, abc.ABC):
    output_names: list[str]

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.spec = policy, policy.spec
        memory = policy.agent.nets.new_memory(acting=True)
        self.widths = {name: len(each) for name, each in memory.items()}
        self.memory_width = sum(self.widths.values())

    @abc.abstractmethod
    def feed(self, observation: tuple[Array, ...], mask: Array, memory: Array) -> Arrays:
        """The file's inputs, in order, for a batch of raw observations."""

    @abc.abstractmethod
    def expect(self, parts: list[Array], memory: Array) -> Arrays:
        """The deterministic outputs that go with the policy's own actions and next memory."""

    def act(
        self,
        observation: Observation,
        mask: Tensor | None,
        memory: Tensor | None,
        noise: Noise | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        policy = self.policy
        given = {}
        if memory is not None:
            parts = memory.split([*self.widths.values()], -1) if len(self.widths) > 1 else [memory]
            given = dict(zip(self.widths, parts, strict=True))
        action, after = policy.agent.act(
            policy.state, observation, mask, given, noise, policy.numbers
        )
        return action, [torch.cat([*after.values()], -1)] if after else []


class DefaultLayout(Layout):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        parts = [".".join(map(str, ("action", *part.path))) for part in self.spec.parts]
        self.output_names = parts + ["next_memory"] * bool(self.memory_width)
        self.takes_mask = self.spec.mask_source in ("method", "info")
        extras = ["mask"] * self.takes_mask + ["memory"] * bool(self.memory_width)
        taken = {*self.output_names, *extras}
        names = (field.name("observation") for field in self.spec.fields)
        self.field_names = [f"observation.{name}" if name in taken else name for name in names]

    def feed(self, observation: tuple[Array, ...], mask: Array, memory: Array) -> Arrays:
        inputs = dict(zip(self.field_names, observation, strict=True))
        inputs |= {"mask": mask} if self.takes_mask else {}
        return inputs | ({"memory": memory} if self.memory_width else {})

    def expect(self, parts: list[Array], memory: Array) -> Arrays:
        return dict(zip(self.output_names, [*parts, memory], strict=False))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self.spec.fields)
        observation, mask = inputs[:count], inputs[count] if self.takes_mask else None
        if self.spec.mask_source == "observation":
            pairs = zip(self.spec.fields, observation, strict=True)
            pieces = [x.flatten(1) for field, x in pairs if field.path[0] == MASK_KEY]
            mask = torch.cat(pieces, 1).float() != 0
        action, memory = self.act(observation, mask, inputs[-1] if self.memory_width else None)
        return *environment_action(self.spec, action), *memory


class UnityLayout(Layout):
    """The names that the runtime of Unity's ML-Agents looks up."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        sizes = {"continuous": self.spec.continuous, "discrete": self.spec.choices}
        self.kinds = [kind for kind, size in sizes.items() if size]
        patterns = ("{}_actions", "deterministic_{}_actions", "{}_action_output_shape")
        actions = [pattern.format(kind) for kind in self.kinds for pattern in patterns]
        memory = ["recurrent_out"] * bool(self.memory_width)
        self.output_names = ["version_number", "memory_size", *actions, *memory]

    def feed(self, observation: tuple[Array, ...], mask: Array, memory: Array) -> Arrays:
        inputs, fields = {}, self.policy.agent.nets.inputs.each
        for index, (each, raw) in enumerate(zip(fields, observation, strict=True)):
            raw = np.moveaxis(raw, -1, -3) if each.layout in ("hwc", "nhwc") else raw
            shape = each.float_shape if each.layout else (each.field.size,)
            scaled = raw.reshape(len(raw), *shape) / each.pixel_scale
            inputs[f"obs_{index}"] = scaled.astype(np.float32)
        if self.spec.branches:
            inputs["action_masks"] = mask.astype(np.float32)
        return inputs | ({"recurrent_in": memory[:, None]} if self.memory_width else {})

    def expect(self, parts: list[Array], memory: Array) -> Arrays:
        expected = {"recurrent_out": memory[:, None]} if self.memory_width else {}
        for kind in self.kinds:
            pairs = zip(self.spec.parts, parts, strict=True)
            own = [
                (a - p.start).reshape(len(a), -1)
                for p, a in pairs
                if bool(p.choices) == (kind == "discrete")
            ]
            expected[f"deterministic_{kind}_actions"] = np.concatenate(own, 1)
        return expected

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, batch = self.spec, inputs[0].shape[0]
        observation = tuple(map(_as_declared, self.policy.agent.nets.inputs.each, inputs))
        mask = inputs[len(observation)] > 0 if spec.branches else None
        memory = inputs[-1][:, 0] if self.memory_width else None
        like = inputs[0].reshape(batch, -1)[:, :1]
        noise = {}
        if spec.continuous:
            noise["continuous"] = torch.randn_like(like.expand(-1, spec.continuous))
        if spec.branches:
            noise["discrete"] = torch.rand_like(like.expand(-1, spec.choices))
        sampled, _ = self.act(observation, mask, memory, noise)
        deterministic, after = self.act(observation, mask, memory)

        outputs = [torch.tensor([UNITY_VERSION]), torch.tensor([float(self.memory_width)])]
        if spec.continuous:
            outputs += [self._continuous(action) for action in (sampled, deterministic)]
            outputs.append(torch.tensor([float(spec.continuous)]))
        if spec.branches:
            outputs += [action[:, spec.continuous :].long() for action in (sampled, deterministic)]
            outputs.append(torch.tensor([[float(size) for size in spec.branches]]))
        return *outputs, *(each[:, None] for each in after)

    def _continuous(self, action: Tensor) -> Tensor:
        pairs = zip(self.spec.parts, environment_action(self.spec, action), strict=True)
        return torch.cat(
            [value.reshape(-1, part.size).float() for part, value in pairs if not part.choices], 1
        )


def _as_declared(each: Input, value: Tensor) -> Tensor:
    """From Unity's `[B, n]` or `[B, C, H, W]` in 0..1 to the field's own shape and units."""
    shape = each.field.shape
    if each.layout in ("hwc", "nhwc"):
        value = value.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1)
    return value.reshape(-1, *shape) * each.pixel_scale
