"""Decorators that compile numba kernels, and cache them on disk.

The cache replaces numba's own, which cannot be read from a read-only installation, misses edits to the kernels that
a kernel calls, and has an index that concurrent processes can corrupt. Here each compiled signature is one file,
whose name is a digest of everything that it depends on.
"""

import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from numba.extending import is_jitted

_COMPILER_SOURCE_PATHS = [Path(__file__), Path(__file__).with_name("simd.py")]

# A number inside a kernel. Most are float32, which numba distinguishes from Python's float and type checkers do not.
Scalar = Any


def _list_cache_directories() -> list[Path]:
    """List the cache directories in order of preference. All are read, and the first writable one is written."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    parents = [os.environ.get("NUMBA_CACHE_DIR"), Path(__file__).with_name("__pycache__"), user_cache]
    return [Path(parent, "parkscan-kernels") for parent in parents if parent and not str(parent).startswith("~")]


@cache
def _compute_source_digest(module_name: str) -> str:
    """Hash the source of a module, of the compiler options, and of every module whose kernels it imports."""
    module = sys.modules[module_name]
    dependencies = {value.py_func.__module__ for value in vars(module).values() if is_jitted(value)} - {module_name}
    source = b"".join(path.read_bytes() for path in (Path(str(module.__file__)), *_COMPILER_SOURCE_PATHS))
    dependency_digests = "".join(map(_compute_source_digest, sorted(dependencies)))
    return hashlib.sha256(source + dependency_digests.encode()).hexdigest()


class KernelCache(caching.NullCache):
    """The on-disk cache of one kernel, with the interface that a numba dispatcher expects."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def _build_file_name(self, signature: Any, codegen: Any) -> str:
        source_digest = _compute_source_digest(self.function.__module__)
        key = repr((str(signature), codegen.magic_tuple(), numba.__version__, sys.version_info[:2], source_digest))
        return f"{self.function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for directory in _list_cache_directories():
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                payload = pickle.loads((directory / self._build_file_name(signature, context.codegen())).read_bytes())
                return compiler.CompileResult._rebuild(context, *payload)
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        for directory in _list_cache_directories():
            temporary_path = directory / f".{uuid.uuid4().hex}"
            with suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(serialize.dumps(compile_result._reduce()))
                temporary_path.replace(directory / self._build_file_name(signature, compile_result.codegen))
                return


def _make_kernel_decorator(**options: Any) -> Callable[[Callable], Any]:
    """Make a decorator that passes `options` to `numba.njit`, releases the GIL and uses `KernelCache`."""
    options["no_cfunc_wrapper"] = True

    def compile_lazily(function: Callable) -> Any:
        dispatcher: Any = numba.njit(function, error_model="numpy", nogil=True, **options)
        dispatcher._cache = KernelCache(function)
        # Strip literal types. Otherwise a kernel that is called with 0, 1 and 2 is compiled once for each constant.
        get_call_template = dispatcher.get_call_template
        dispatcher.get_call_template = lambda argument_types, keyword_types: get_call_template(
            tuple(map(numba.types.unliteral, argument_types)), keyword_types
        )
        return dispatcher

    return compile_lazily


# No fast-math: with it, rounding depends on what was inlined, and so on the state of the cache at compile time.
kernel = _make_kernel_decorator()
# For functions that only other kernels call. A Python wrapper would take longer to compile than the function itself.
inline_kernel = _make_kernel_decorator(forceinline=True, no_cpython_wrapper=True)
# For loops over finite values only, whose minima and maxima can then be vectorised. Rounding is unchanged.
finite_kernel = _make_kernel_decorator(fastmath={"nnan", "ninf", "nsz"})
# For long sums, which can then be vectorised. Only for a kernel that neither calls nor is called by another.
reduction_kernel = _make_kernel_decorator(fastmath={"reassoc", "contract", "nnan", "ninf", "nsz"})
