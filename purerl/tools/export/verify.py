"""Comparing an exported file with the Python policy, before the file is written."""

import numpy as np

from purerl.core.errors import PurerlError
from purerl.core.spaces import Array, Leaf, nest
from purerl.core.spec import MASK_KEY, UNBOUNDED
from purerl.core.statistics import Moments
from purerl.tools.export.layouts import Layout
from purerl.trainer.policy import Policy

BATCH_SIZES = (1, 2, 13)
TOLERANCE = 1e-4


def random_inputs(
    policy: Policy, count: int, generator: np.random.Generator
) -> tuple[tuple[Array, ...], Array, Array]:
    """Observations, masks that allow something in every branch, and non-zero memory."""
    spec = policy.spec
    mask = generator.random((count, spec.choices)) < (0.6 if spec.masked else 2)
    for first, size in zip(np.cumsum((0, *spec.branches)), spec.branches, strict=False):
        mask[np.arange(count), first + generator.integers(size, size=count)] = True
    fields, unused_mask = [], mask
    for field, moments in zip(spec.fields, policy.state.tracked.observations, strict=True):
        if spec.mask_source == "observation" and field.path[0] == MASK_KEY:
            values, unused_mask = unused_mask[:, : field.size], unused_mask[:, field.size :]
        else:
            values = _random_field(field, moments, count, generator)
        fields.append(values.reshape(count, *field.shape).astype(field.dtype))
    width = sum(map(len, policy.agent.nets.new_memory(acting=True).values()))
    return tuple(fields), mask, generator.uniform(-1, 1, (count, width)).astype(np.float32)


def verify(model: bytes, graph: Layout) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    policy, generator = graph.policy, np.random.default_rng(1)
    for count in BATCH_SIZES:
        observation, mask, memory = random_inputs(policy, count, generator)
        try:
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            results = session.run(graph.output_names, graph.feed(observation, mask, memory))
        except Exception as error:
            raise PurerlError(
                f"onnxruntime cannot run the exported policy, so nothing was written: {error}"
            ) from None
        outputs = dict(zip(graph.output_names, results, strict=True))
        answers = _python_answers(policy, observation, mask, memory)
        for name, wanted in graph.expect(*answers).items():
            scale = max(1.0, np.abs(wanted.astype(float)).max()) if wanted.dtype.kind == "f" else 0
            if outputs[name].shape != wanted.shape or not np.allclose(
                outputs[name], wanted, 0, TOLERANCE * scale
            ):
                raise PurerlError(
                    f"The exported {name} differs from the Python policy's on a batch of {count}, "
                    "so nothing was written. A module of your own may depend on the batch's size "
                    "or on Python state."
                )


def _python_answers(
    policy: Policy, observation: tuple[Array, ...], mask: Array, memory: Array
) -> tuple[list[Array], Array]:
    """One `act` a row, as a user would call it."""
    spec, width = policy.spec, memory.shape[1]
    actions, memories = [], np.zeros_like(memory)
    for row in range(len(mask)):
        whole = np.pad(memory[row], (0, sum(policy.agent.nets.memory_widths.values()) - width))
        raw = nest(spec.observation_space, (field[row] for field in observation))
        action, after = policy.act(raw, whole, mask[row] if spec.masked else None)
        actions.append(action)
        if after is not None:
            memories[row] = after[:width]
    return [np.array([part.pick(action) for action in actions]) for part in spec.parts], memories


def _random_field(
    field: Leaf, moments: Moments | None, count: int, generator: np.random.Generator
) -> Array:
    shape = (count, *field.shape)
    if field.choices:
        return field.start + generator.integers(np.reshape(field.choices, field.shape), size=shape)
    low, high = field.space.low.astype(float), field.space.high.astype(float)
    values = generator.standard_normal(shape)
    if moments is not None:  # Where the policy has been.
        values = moments.mean.numpy() + values * moments.variance.sqrt().numpy()
    elif (np.maximum(-low, high) < UNBOUNDED).all():
        values = generator.uniform(low, high, shape)
    values = np.clip(values, low, high)
    return values if field.dtype.kind == "f" else values.round()
