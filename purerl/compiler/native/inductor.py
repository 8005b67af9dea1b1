"""Writing a kernel's loops, with Inductor's settings for small programs."""

import contextlib
import functools
import re
import tempfile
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

from purerl.compiler.lowering import Kernel
from purerl.compiler.native.cpp import FLAGS
from purerl.compiler.native.loading import CONSTANTS, SOURCE
from purerl.compiler.native.passes import tidy
from purerl.compiler.native.rewrites import cpu_rewrites
from purerl.compiler.native.source import split
from purerl.compiler.native.steps import FEWEST_SHARED
from purerl.compiler.plain import as_function
from purerl.core.errors import quietly

SETTINGS: dict[str, Any] = FLAGS | {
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


def write(kernel: Kernel, layout: list[Any], folder: Path) -> str:
    """Put the kernel's Python and constants in a new folder, and return the C++ of its loops."""
    tensors = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layout]
    known = torch._inductor.config.get_config_copy()
    own = {"cpp.threads": kernel.threads, "cpp.min_chunk_size": FEWEST_SHARED // kernel.threads}
    settings = {k: v for k, v in (SETTINGS | own).items() if k in known}
    with (
        tempfile.TemporaryDirectory(prefix="purerl-") as scratch,
        mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=scratch),
        torch._inductor.config.patch(settings),
        _without_needless_work(),
        quietly(),
    ):
        graph = make_fx(as_function(kernel), cpu_rewrites(), tracing_mode="fake")(*tensors)
        module, constants = _write_module(graph, tensors)
    # Other kernels' loops go into the same library.
    module = re.sub(r"\bcpp_fused", f"loop_{folder.name[:16]}", module)
    cpp, python = split(module, constants, kernel.threads)
    folder.mkdir()
    (folder / SOURCE).write_text(python)
    torch.save(constants, folder / CONSTANTS)
    return cpp


@contextlib.contextmanager
def _without_needless_work() -> Iterator[None]:
    """Expanding is enough for an index, and the table of types need be filled only once."""
    once = functools.cache(DtypePropagationOpsHandler.__init__)
    with (
        mock.patch("sympy.simplify", sympy.expand),
        mock.patch.object(DtypePropagationOpsHandler, "__init__", once),
    ):
        yield


class _Written(BaseException):
    """Carries the module out of Inductor, before that would build it."""


def _write_module(graph: GraphModule, tensors: list[Tensor]) -> tuple[str, dict[str, Tensor]]:
    def hand_over(lowering: GraphLowering) -> NoReturn:
        raise _Written(lowering.codegen()[0].value, dict(lowering.constants))

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", hand_over), torch.no_grad():
            compile_fx(graph, tensors)
    except _Written as written:
        return written.args
    raise RuntimeError("Inductor wrote no program")
