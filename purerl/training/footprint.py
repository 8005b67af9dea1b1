"""The memory and arithmetic that a run needs, worked out from its settings.

The factors are fitted to the peaks of eager runs, which need more than compiled ones.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from purerl.algos.base import OffPolicy, OnPolicy
from purerl.algos.signals.base import RewardSignal
from purerl.algos.signals.curiosity import Curiosity
from purerl.algos.signals.gail import GAIL
from purerl.config import Experiment
from purerl.core.spec import Spec
from purerl.core.trees import tree_leaves
from purerl.envs.task import Task
from purerl.nets.config import Net
from purerl.nets.encoders import cnn_sizes
from purerl.nets.inputs import Inputs
from purerl.nets.networks import with_trunk
from purerl.trainer.replay import row_bytes

FLOAT = 4
BYTES_PER_WEIGHT = 40  # With its gradient, moments, target, temporaries and a checkpoint's copy.
BYTES_PER_COPY = 8_000  # The lightest of Gymnasium environments.
BYTES_PER_NETWORK = 10_000  # Its tensors' Python objects.
BYTES_PER_INDEX = 32  # A minibatch order, and the copies made to shuffle it.


class Counts(NamedTuple):
    """Counts of floats. Activations are for one row."""

    weights: int
    activations: int
    widest: int


class Footprint:
    def __init__(self, experiment: Experiment, task: Task, copies: int) -> None:
        self.experiment = experiment
        self.bytes = 0
        self.updates = 0.0
        """After one rollout."""
        self.update_work = 0
        """Multiply-adds in one update's forward pass."""
        for team in task.teams.values():
            slots = copies * team.seats
            self.bytes += slots * BYTES_PER_COPY * (task.tensor_env is None)
            self._add(team.spec, slots)

    def _add(self, spec: Spec, slots: int) -> None:
        experiment = self.experiment
        algo, net, cloning = experiment.algo, experiment.net, experiment.cloning
        heads, inputs = algo.heads(spec), Inputs(spec, net.image_layout, net.images_by_shape)
        actions = spec.continuous + spec.choices
        logits = spec.continuous + len(spec.branches) * max(spec.branches, default=0)  # Padded.

        networks = with_trunk(algo.networks(spec, len(experiment.rewards)), net, inputs)
        towers: list[tuple[int, Counts]] = []
        trunk, work = 0, 0
        for name, each in networks.items():
            hidden, copies = heads.widths(net) if each.hidden is None else each.hidden, each.copies
            widths = [trunk or _features(inputs, net), *hidden]
            if not trunk:
                counts = _network(inputs, net, hidden, each.outputs, net.memory)
            else:
                widths += [max(heads.widths(net), default=trunk)] * bool(each.action_size)
                layers = [*widths[1:], each.outputs]
                counts = Counts(_dense_weights([trunk, *layers], 0), sum(layers), max(layers))
            towers.append((copies or 1, counts))
            if name == "trunk":
                trunk = net.memory or widths[-1]
            else:  # Threads were fitted to networks that share nothing.
                dense = [_features(inputs, net), *(hidden or heads.widths(net))]
                work += (copies or 1) * _dense_weights(dense, net.memory)
        signals = [_network(inputs, net, _widths(each), 0) for each in experiment.signals.values()]
        towers += [(2, each) for each in signals]  # A signal has up to two networks.
        weights = sum(copies * each.weights for copies, each in towers)
        weights += sum(_action_weights(each, actions) for each in experiment.signals.values())
        widest = max(each.widest for _, each in towers)
        scaled = sum(math.prod(each.float_shape) for each in inputs.each)
        logit_copies = 3 + spec.masked + (logits > actions)
        # A one-hot vector is made from booleans.
        forward = FLOAT * (scaled + max(2 * widest, logit_copies * logits)) + scaled + logits
        activations = sum(n * each.activations for n, each in towers) + 2 * actions * len(signals)
        critics = sum(each.copies for each in networks.values())
        logit_copies += 1 + 4 * critics  # Gradients, and expectations over the choices.
        backward = FLOAT * (3 * activations + 2 * (widest + scaled) + logit_copies * logits)
        stored = 2 * row_bytes(spec)

        rows = algo.rollout_steps * slots
        length, burn_in = (net.sequence_length, net.burn_in) if net.memory else (1, 0)

        def with_burn_in(batch: int) -> int:
            return max(1, batch // length) * (burn_in + length)

        kept = rows * (stored + FLOAT * actions)  # With the noise for each choice.
        if isinstance(algo, OffPolicy):
            batch, updates = with_burn_in(algo.batch_size), rows * algo.updates_per_step
            kept += algo.replay_size * row_bytes(spec)
            whole_rollout = rows if signals else slots
        else:
            assert isinstance(algo, OnPolicy)
            epochs, size = algo.passes()
            batch, whole_rollout = min(rows, max(size or rows, length)), rows
            updates = min(epochs * math.ceil(rows / batch), 10**100)
            draws = [algo.noise(spec, 1, 1), *(s.noise(1, 1) for s in experiment.signals.values())]
            noise = sum(math.prod(draw.shape) for draw in tree_leaves(draws))
            kept += epochs * rows * (BYTES_PER_INDEX + FLOAT * noise)
            kept += rows * FLOAT * 14 * net.memory
        largest = max(batch, with_burn_in(cloning.batch_size) if cloning else 0)
        self.bytes += (
            kept
            + weights * BYTES_PER_WEIGHT
            + critics * BYTES_PER_NETWORK
            + max(whole_rollout * forward, largest * (backward + stored))
        )
        self.updates = max(self.updates, updates)
        pixels = sum(each.field.size for each in inputs.each if each.layout)
        self.update_work = max(self.update_work, batch * (work + 200 * pixels))


def _network(
    inputs: Inputs, net: Net, hidden: Sequence[int], outputs: int, memory: int = 0
) -> Counts:
    images = [cnn_sizes(each, net) for each in inputs.each if each.layout]
    widths = [_features(inputs, net), *hidden]
    layers = [*hidden, 6 * memory, outputs, *(size for _, sizes in images for size in sizes)]
    weights = _dense_weights(widths, memory) + (memory or widths[-1]) * outputs
    return Counts(weights + sum(count for count, _ in images), sum(layers), max(layers))


def _widths(signal: RewardSignal) -> list[int]:
    """By the names that the built-in signals use, which in a user's may mean something else."""
    given = tree_leaves([getattr(signal, name, ()) for name in ("hidden", "features")])
    return [width for width in given if isinstance(width, int)]


def _action_weights(signal: RewardSignal, actions: int) -> int:
    """Of a signal's layers that take or predict the action."""
    if isinstance(signal, Curiosity):
        return max((*signal.hidden, signal.features)) * (4 * signal.features + 2 * actions)
    return actions * (signal.hidden or (1,))[0] if isinstance(signal, GAIL) else 0


def _features(inputs: Inputs, net: Net) -> int:
    return sum(net.cnn_features if each.layout else each.float_shape[0] for each in inputs.each)


def _dense_weights(widths: Sequence[int], memory: int) -> int:
    return sum(a * b for a, b in itertools.pairwise(widths)) + 4 * memory * (widths[-1] + memory)
