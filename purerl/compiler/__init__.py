"""The one door to the compiler, and the only place where private torch names are used."""

from purerl.compiler.door import compile_kernels
from purerl.compiler.kernel import Kernel
from purerl.compiler.precision import BFloat16Matmuls

__all__ = ["BFloat16Matmuls", "Kernel", "compile_kernels"]
