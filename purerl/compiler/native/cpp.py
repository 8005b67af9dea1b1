"""Running the C++ compiler, with the flags that Inductor would give it."""

import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from purerl.compiler.cache import Entry, cpp_compiler, key_of, machine
from purerl.core.fingerprints import digest

HEADER = """#include <torch/csrc/inductor/cpp_prefix.h>
#include <c10/util/FunctionRef.h>
using Share = c10::function_ref<void(int64_t)>;
extern "C" void purerl_share_out(int64_t count, const Share& share);
"""
FLAGS = {"cpp.vec_isa_ok": True, "cpp.enable_floating_point_contract_flag": "fast"}


def precompiled_header() -> Path:
    """Torch's headers take longer to compile than a program's loops, so that is done only once."""
    compiler = Path(shutil.which(cpp_compiler()) or "").resolve()
    entry = Entry(
        digest(machine(), torch.__file__, compiler, compiler.stat().st_mtime, FLAGS, HEADER)
    )
    header = entry.folder / "header.h"
    with entry.lock():
        if not entry.is_whole:
            header.write_text(HEADER)
            entry.seal([header, _compile(header, header.name, precompiling=True)])
    return header


def runner_library() -> Path:
    source = "".join(Path(__file__).with_name(f"{x}.cpp").read_text() for x in ("pool", "runner"))
    entry = Entry(key_of(source))
    library = entry.folder / "runner.so"
    with entry.lock():
        if not entry.is_whole:
            library.unlink(missing_ok=True)  # A process may have the damaged one loaded.
            build_library(library, source)
            entry.seal([library])
    return library


def build_library(library: Path, cpp: str) -> None:
    source = library.with_suffix(".cpp")
    source.write_text(cpp)
    _compile(source, library.stem, header=precompiled_header())


def _compile(
    source: Path, name: str, *, precompiling: bool = False, header: Path | None = None
) -> Path:
    # Imported late, as a warm start does without the compiler.
    from torch._inductor import config, cpp_builder, cpu_vec_isa

    with config.patch(FLAGS):
        options = cpp_builder.CppTorchDeviceOptions(
            vec_isa=cpu_vec_isa.pick_vec_isa(), device_type="cpu", precompiling=precompiling
        )
        options.precompiled_header = shlex.quote(str(header)) if header else None
        builder = cpp_builder.CppBuilder(name, source.name, options, ".")
    # The builder's own run would split a folder's name at its spaces.
    command = [*shlex.split(builder.get_command_line()), "-w"]
    result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise RuntimeError(errors[0] if errors else f"{command[0]} exited with {result.returncode}")
    return source.parent / builder.get_target_file_path()
