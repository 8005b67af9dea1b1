"""The one door to the compiler, and the only place where private torch names are used."""

from purerl.training.compiler.door import compile_kernels
from purerl.training.compiler.kernel import Kernel
from purerl.training.compiler.precision import BFloat16Products

__all__ = ["BFloat16Products", "Kernel", "compile_kernels"]
