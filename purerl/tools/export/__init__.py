"""A policy as one ONNX file: raw observations in, actions that the environment accepts out."""

import contextlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from purerl.core.errors import PurerlError, first_line, import_extra, quietly
from purerl.core.names import name_of
from purerl.core.paths import replacing
from purerl.runs.checkpoints import Which
from purerl.runs.folder import RunFolder
from purerl.runs.loading import load_policy
from purerl.runs.reading import read_experiment
from purerl.tools.export.layouts import DefaultLayout, Layout, UnityLayout
from purerl.tools.export.opsets import OLD_OPSET, lowered
from purerl.tools.export.verify import random_inputs, verify

OPSET = 18
LAYOUTS: dict[str, type[Layout]] = {"default": DefaultLayout, "unity": UnityLayout}


@dataclass(frozen=True)
class Exported:
    path: Path
    opset: int
    inputs: list[str]
    outputs: list[str]
    notes: list[str]

    def __str__(self) -> str:
        lines = [f"in   {each}" for each in self.inputs] + [f"out  {each}" for each in self.outputs]
        wrote = f"Wrote {self.path} (opset {self.opset}), checked against onnxruntime."
        return "\n".join([*lines, *self.notes, wrote])


def export_policy(
    run_dir: str | os.PathLike[str],
    output: Path,
    layout: Literal["default", "unity"],
    which: Which,
    team: str | None,
    changes: Mapping[str, Any],
) -> Exported:
    onnx, *_ = (import_extra(name, "export") for name in ("onnx", "onnxruntime", "onnxscript"))
    if layout not in LAYOUTS:
        raise PurerlError(f"The layout is 'default' or 'unity', not {layout!r}.")
    if output.is_dir():
        raise PurerlError(f"{output} is a folder. Name a file, such as {output / 'policy.onnx'}.")
    graph = LAYOUTS[layout](load_policy(run_dir, which, team, changes))
    model, notes = _convert(graph), []
    if layout == "unity":
        model, obstacle = lowered(model)
        if obstacle:
            notes.append(
                f"{obstacle} does not exist in opset {OLD_OPSET}, so older Unity runtimes will "
                "not read this file."
            )
    onnx.checker.check_model(model, full_check=True)
    verify(model.SerializeToString(), graph)

    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as partial:
        partial.write_bytes(model.SerializeToString())
    if wrappers := read_experiment(RunFolder(run_dir), changes).env.wrappers:
        names = ", ".join(name_of(wrapper.name) for wrapper in wrappers)
        notes.append(
            "The file does not contain these environment wrappers, so apply them yourself: "
            f"{names}."
        )
    inputs, outputs = (
        [_describe(onnx, value) for value in side]
        for side in (model.graph.input, model.graph.output)
    )
    return Exported(output, model.opset_import[0].version, inputs, outputs, notes)


def _convert(graph: Layout) -> Any:
    # Each input gets a tensor of its own: the exporter would take one tensor, given twice, for one
    # input.
    example = graph.feed(*random_inputs(graph.policy, 3, np.random.default_rng(0)))
    tensors = tuple(torch.from_numpy(array.copy()) for array in example.values())
    try:
        with quietly(), contextlib.redirect_stderr(io.StringIO()):
            batch = torch.export.Dim("batch")
            program = torch.onnx.export(
                graph.eval(),
                tensors,
                input_names=list(example),
                output_names=graph.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in tensors),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise PurerlError(
            f"The network cannot be written as ONNX ({first_line(error.__cause__ or error)})."
        ) from None
    assert program is not None
    model = program.model_proto
    top = model.graph
    for part in (top, *top.node, *top.input, *top.output, *top.value_info, *top.initializer):
        del part.metadata_props[:]  # They hold stack traces, with this machine's paths.
    return model


def _describe(onnx: Any, value: Any) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
    return f"{value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"
