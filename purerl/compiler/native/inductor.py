"""Tracing and building, with Inductor's settings for small programs."""

import contextlib
import copy
import functools
import hashlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.graph import GraphLowering
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from purerl.compiler.kernel import Kernel
from purerl.compiler.native.cpp import FLAGS, build_library
from purerl.compiler.native.passes import tidy
from purerl.compiler.native.rewrites import cpu_rewrites
from purerl.compiler.native.runner import CONSTANTS, LIBRARY, SOURCE
from purerl.compiler.native.source import split

SETTINGS: dict[str, Any] = FLAGS | {
    "cpp.min_chunk_size": 2_048,
    "post_grad_custom_pre_pass": tidy,
    "alignment_asserts": False,
    "layout_optimization": False,
    "pattern_matcher": False,
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    "comment_origin": False,
    "graph_partition": False,
    "fx_graph_cache": False,
    "compile_threads": 1,
}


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


def trace(kernel: Kernel, threads: int) -> GraphModule:
    """Call the procedure once, on tensors that have shapes and no data."""
    rewrites = cpu_rewrites(threads) if kernel.tensors[0].is_cpu else {}
    with _quietly():
        graph = make_fx(
            lambda *tensors: kernel.call(*tensors),
            rewrites,
            tracing_mode="fake",
            _allow_non_fake_inputs=True,
        )(*kernel.tensors)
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
def build(kernel: Kernel, graph: GraphModule, threads: int) -> Iterator[list[Path]]:
    """The files that `program.load` needs."""
    known = torch._inductor.config.get_config_copy()
    settings = {k: v for k, v in (SETTINGS | {"cpp.threads": threads}).items() if k in known}
    with (
        tempfile.TemporaryDirectory(prefix="purerl-") as scratch,
        mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=scratch),
        torch._inductor.config.patch(settings),
        _without_needless_work(),
        _quietly(),
    ):
        library, source, data = (Path(scratch, name) for name in (LIBRARY, SOURCE, CONSTANTS))
        flat, closed_over = _with_constants_as_inputs(graph)
        module, constants = _write_module(flat, [*closed_over, *kernel.tensors])
        cpp, python = split(module, constants)
        build_library(library, cpp)
        source.write_text(python)
        torch.save((closed_over, constants), data)
        yield [library, source, data]


@contextlib.contextmanager
def _without_needless_work() -> Iterator[None]:
    """Expanding is enough for an index, and the table of types need be filled only once."""
    once = functools.cache(DtypePropagationOpsHandler.__init__)
    with (
        mock.patch("sympy.simplify", sympy.expand),
        mock.patch.object(DtypePropagationOpsHandler, "__init__", once),
    ):
        yield


def _with_constants_as_inputs(graph: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """They come before the other inputs."""
    nodes = copy.deepcopy(graph.graph)
    constants: list[Tensor] = []
    for node in nodes.find_nodes(op="get_attr"):
        constants.insert(0, getattr(graph, node.target).detach().clone())
        with nodes.inserting_before():
            node.replace_all_uses_with(nodes.placeholder(f"constant{len(constants)}"))
        nodes.erase_node(node)
    return GraphModule({}, nodes), constants


class _Written(BaseException):
    """Carries the module out of Inductor, before that would build it."""


def _write_module(graph: GraphModule, tensors: list[Tensor]) -> tuple[str, dict[str, Tensor]]:
    def hand_over(lowering: GraphLowering) -> NoReturn:
        if len(lowering.graph.find_nodes(op="placeholder")) != len(tensors):
            raise RuntimeError("two of the kernel's tensors share memory")
        raise _Written(lowering.codegen()[0].value, dict(lowering.constants))

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", hand_over), torch.no_grad():
            compile_fx(graph, tensors)
    except _Written as written:
        return written.args
    raise RuntimeError("Inductor wrote no program")
