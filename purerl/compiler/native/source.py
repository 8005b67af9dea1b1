"""Cutting the module that Inductor writes into one C++ file and one Python function.

As written, it would import the compiler, and compile torch's headers again for each of its loops.
"""

import ast
import builtins
import re
from collections.abc import Collection
from typing import Any

from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings

from purerl.compiler.native.runner import WRITE_INTO_BUFFERS

BOOKKEEPING = (
    "empty_strided_cpu",
    "reinterpret_tensor",
    "assert_size_stride",
    "assert_size_stride_grouped",
    "args.clear",
)


def split(module: str, constants: Collection[str]) -> tuple[str, str]:
    """The C++ of all loops, and the Python that `program.load` runs."""
    statements = ast.parse(module).body
    (call,) = (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "call")
    if ast.unparse(call.body[-1]) != "return ()":
        raise RuntimeError("the program leaves some of its writes to its caller")
    loops: dict[str, Any] = {
        s.targets[0].id: [ast.literal_eval(each) for each in s.value.args]  # type: ignore[attr-defined]
        for s in statements
        if isinstance(s, ast.Assign) and _callee(s.value) == "async_compile.cpp_pybinding"
    }
    entries = {name: f"loop{index}" for index, name in enumerate(loops)}

    given = {*loops, *constants, "extern_kernels", "args", *dir(builtins)}
    wanted = _names(call, ast.Load) - _names(call, ast.Store) - given
    preamble = [s for s in statements if _defined_by(s) & (wanted | {"torch"})]
    if missing := wanted.difference(*map(_defined_by, preamble)):
        raise RuntimeError(f"the program needs {', '.join(missing)}")
    matmuls = [f"extern_kernels.{name}" for name in WRITE_INTO_BUFFERS]
    harmless = {*loops, *BOOKKEEPING, *matmuls}
    only_fills = all(
        _callee(node) in harmless for node in ast.walk(call) if isinstance(node, ast.Call)
    )
    python = [*map(ast.unparse, [*preamble, call]), f"LOOPS = {entries}"]
    python.append(f"ONLY_FILLS_BUFFERS = {only_fills}")

    bound = [_with_binding(entries[name], *loop) for name, loop in loops.items()]
    # Headers go first, as inside a namespace they must find themselves already included.
    headers = dict.fromkeys(re.findall(r"^#(?:include|define PY_).*", "\n".join(bound), re.M))
    return "\n".join([*headers, *bound]), "\n".join(python)


def _with_binding(entry: str, types: list[str], code: str) -> str:
    arguments = ", ".join(
        f"parse_arg<{kind.replace('const ', '')}>(args, {n})" for n, kind in enumerate(types)
    )
    binding = Bindings.suffix_template.format(
        arg_len=len(types),
        call_entry_func=Bindings.call_entry_function.format(arguments),
        entry_func=entry,
        extra_parse_arg="",
    )
    both = re.sub(r"\bkernel\(", f"{entry}(", code + binding)
    return f"namespace of_{entry} {{\n{both}\n}}"


def _callee(node: ast.AST) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names}
    return _names(statement, ast.Store) if isinstance(statement, ast.Assign) else set()
