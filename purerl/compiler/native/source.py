"""Cutting the module that Inductor writes into one C++ file and one Python function.

As written, it would import the compiler, and compile torch's headers again for each of its loops.
"""

import ast
import builtins
import re
from collections.abc import Collection
from typing import Any

BOUND = (
    "empty_strided_cpu",
    "reinterpret_tensor",
    "assert_size_stride",
    "assert_size_stride_grouped",
    "args.clear",
    "extern_kernels.mm",
    "extern_kernels.bmm",
)
PARALLEL = re.compile(
    r"^( *)#pragma omp for(.* collapse\((?P<depth>\d+)\))?.*\n(?P<nest>(.*\n)+?\1}\n)", re.M
)
FOR = re.compile(
    r"for\(int64_t (?P<x>\w+)=\S+\(0L*\); \1<\S+\((?P<end>\d+)L*\); \1\+=\S+\((?P<step>\d+)L*\)\)"
)


def split(module: str, constants: Collection[str], threads: int) -> tuple[str, str]:
    """The C++ of all loops, and the Python that `loading.load` runs."""
    statements = ast.parse(module).body
    (call,) = (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "call")
    if ast.unparse(call.body[-1]) != "return ()":
        raise RuntimeError("the program leaves some of its writes to its caller")
    loops: dict[str, Any] = {
        s.targets[0].id: [ast.literal_eval(each) for each in s.value.args]  # type: ignore[attr-defined]
        for s in statements
        if isinstance(s, ast.Assign) and _callee(s.value) == "async_compile.cpp_pybinding"
    }

    given = {*loops, *constants, "extern_kernels", "args", *dir(builtins)}
    wanted = _names(call, ast.Load) - _names(call, ast.Store) - given
    preamble = [s for s in statements if _defined_by(s) & (wanted | {"torch"})]
    if missing := wanted.difference(*map(_defined_by, preamble)):
        raise RuntimeError(f"the program needs {', '.join(missing)}")
    callees = {_callee(node) for node in ast.walk(call) if isinstance(node, ast.Call)}
    python = [*map(ast.unparse, [*preamble, call]), f"LOOPS = {[*loops]}"]
    python.append(f"ONLY_FILLS_BUFFERS = {callees <= {*loops, *BOUND}}")
    cpp = "\n".join(_as_step(name, *loop) for name, loop in loops.items())
    cpp = PARALLEL.sub(lambda found: _shared_out(found, threads), cpp)
    cpp = re.sub(r"#pragma omp (parallel|single|for).*", "", cpp)
    return cpp.replace("omp_get_thread_num()", "0"), "\n".join(python)


def _shared_out(parallel: re.Match[str], threads: int) -> str:
    """OpenMP's loop for `pool.cpp`. One whose threads would need memory of their own is serial."""
    nest, depth = parallel["nest"], int(parallel["depth"] or 1)
    loops = [*map(FOR.match, re.findall(r"for ?\(.*", nest)[:depth])]
    if not all(loops) or re.search(r"_local\b|local_buffer|atomic_add", nest):
        return nest
    counts = {loop: -(-int(loop["end"]) // int(loop["step"])) for loop in loops if loop}
    loop, count = max(counts.items(), key=lambda pair: pair[1])
    x, step, shares = loop["x"], loop["step"], min(threads, count)
    begin, end = (f"{count} * {share} / {shares} * {step}" for share in ("share", "(share + 1)"))
    own = f"for (int64_t {x} = {begin}, end = {end}; {x} < end; {x} += {step})"
    nest = nest.replace(loop[0], own, 1)
    return f"purerl_share_out({shares}, [=](int64_t share) {{\n{nest}}});\n"


def _as_step(name: str, types: list[str], code: str) -> str:
    """A loop as a function that takes its arguments as one array."""
    arguments = ", ".join(f"({kind}) words[{index}]" for index, kind in enumerate(types))
    inner = re.sub(r'extern "C"\s+void\s+kernel\(', f"static void inner_{name}(", code)
    return f'{inner}\nextern "C" void {name}(int64_t* words) {{ inner_{name}({arguments}); }}'


def _callee(node: ast.AST) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names}
    return _names(statement, ast.Store) if isinstance(statement, ast.Assign) else set()
