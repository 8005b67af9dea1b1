"""The one door to the compiler, and the only place where private torch names are used."""

from purerl.training.compiler.door import Kernel, compile_kernels

__all__ = ["Kernel", "compile_kernels"]
