"""Tracing and building, with Inductor's settings for small programs."""

import contextlib
import hashlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch import Tensor
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from purerl.training.compiler.cache import LIBRARY
from purerl.training.compiler.passes import tidy
from purerl.training.compiler.rewrites import CPU_REWRITES

if TYPE_CHECKING:
    from purerl.training.compiler.door import Kernel


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Whatever goes wrong is told in one line by the caller."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def trace(kernel: "Kernel") -> GraphModule:
    """Call the procedure once, on tensors that have shapes and no data."""

    def flat(*tensors: Tensor) -> tuple[()]:
        kernel.notes = kernel.procedure(*tensors) or {}
        return ()

    rewrites = CPU_REWRITES if kernel.tensors[0].is_cpu else {}
    with _quietly():
        graph = make_fx(flat, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)(
            *kernel.tensors
        )
    if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.graph.nodes):
        raise RuntimeError("it turns a tensor into a Python number")
    return graph


def fingerprint(graph: GraphModule) -> str:
    """The operations and every constant that they close over."""
    digest = hashlib.sha256(graph.code.encode())
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target).detach()
        digest.update(repr((constant.dtype, constant.shape, constant.tolist())).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def build(graph: GraphModule, tensors: list[Tensor], threads: int) -> Iterator[dict[str, Path]]:
    """The files of the compiled program, by the names under which they load."""
    with tempfile.TemporaryDirectory(prefix="purerl-") as scratch:
        library = Path(scratch, LIBRARY)
        options: dict[str, Any] = {
            "aot_inductor.output_path": str(library),
            "aot_inductor.precompile_headers": False,
            "aot_inductor.enable_line_tables": False,
            "cpp.threads": threads,
            "cpp.min_chunk_size": 8_192,
            "cpp.vec_isa_ok": True,
            "cpp.enable_floating_point_contract_flag": "fast",
            "post_grad_custom_pre_pass": tidy,
            "size_asserts": False,
            "alignment_asserts": False,
            "layout_optimization": False,
            "pattern_matcher": False,
        }
        known = torch._inductor.config.get_config_copy()
        # The tensors never change, so checks of their shapes would only be more C++ to compile.
        no_checks = mock.patch.object(
            CppWrapperCpu, "generate_input_output_runtime_checks", _no_input_checks
        )
        with _quietly(), no_checks, mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=scratch):
            torch._inductor.aot_compile(
                graph, tuple(tensors), options={k: v for k, v in options.items() if k in known}
            )
        # A program that calls operators through the dispatcher lists them in a file beside it.
        operators = [
            path for path in Path(scratch).glob("*.json") if not path.stem.endswith("metadata")
        ]
        yield {LIBRARY: library} | {library.with_suffix(".json").name: path for path in operators}


def _no_input_checks(wrapper: CppWrapperCpu) -> None:
    write = getattr(wrapper.prefix, "splice_aot", wrapper.prefix.splice)
    write("#define __check_inputs_outputs(...)\n")
