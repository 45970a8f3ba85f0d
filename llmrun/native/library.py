"""Imports llama_cpp as `llama`, from llmrun's own build if there is one, and binds as `ggml` what it leaves out."""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from llmrun.errors import NoRpcError, SetupError
from llmrun.native.library_files import load_fault
from llmrun.toolchain.builds import LIBRARY_VARIABLE, in_use, own_site

if "llama_cpp" not in sys.modules:
    if _site := own_site():
        sys.path.insert(0, str(_site))
        os.environ.pop(LIBRARY_VARIABLE, None)
    if sys.platform == "win32" and (_build := in_use()):
        # Windows would look for a library's dependencies in the working folder. This folder takes its place.
        ctypes.windll.kernel32.SetDllDirectoryW(str(_build.libraries))

try:
    import llama_cpp
except FileNotFoundError as error:
    raise SetupError("llama.cpp's libraries are not installed. Run `llmrun setup`.") from error
except (ImportError, OSError, RuntimeError, AttributeError) as error:
    raise SetupError(f"llama-cpp-python can't be loaded: {error}. Run `llmrun doctor`.") from error

llama: Any = llama_cpp
FOLDER = Path(llama.llama_cpp._lib._name).absolute().parent  # of the libraries that are loaded


class DeviceProps(ctypes.Structure):
    """Mirrors `ggml_backend_dev_props`."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("caps", c_bool * 5),
    )


class ThreadpoolParams(ctypes.Structure):
    """Mirrors `ggml_threadpool_params`."""

    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class InitParams(ctypes.Structure):
    """Mirrors `ggml_init_params`."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class GgufParams(ctypes.Structure):
    """Mirrors `gguf_init_params`."""

    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


# It takes and returns plain C types, but lacks `extern "C"`. These are its names for GCC and Clang, and for MSVC.
_MANGLED = {
    "llama_graph_reserve": (
        "_Z19llama_graph_reserveP13llama_contextjjj",
        "?llama_graph_reserve@@YAPEAUggml_cgraph@@PEAUllama_context@@III@Z",
    )
}

# A backend may be a library of its own, which only its registry reaches. These are functions by their backends.
_IN_BACKENDS = {
    "ggml_backend_rpc_add_server": b"RPC",
    "ggml_backend_rpc_start_server": b"RPC",
    "ggml_threadpool_free": b"CPU",
    "ggml_threadpool_new": b"CPU",
}

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_clear": (None, c_void_p, c_uint8),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_buffer_get_usage": (c_int, c_void_p),
    "ggml_backend_buffer_name": (c_char_p, c_void_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_dev_backend_reg": (c_void_p, c_void_p),
    "ggml_backend_dev_buffer_type": (c_void_p, c_void_p),
    "ggml_backend_dev_by_name": (c_void_p, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_get_props": (None, c_void_p, POINTER(DeviceProps)),
    "ggml_backend_dev_name": (c_char_p, c_void_p),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_by_name": (c_void_p, c_char_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_reg_dev_count": (c_size_t, c_void_p),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_reg_name": (c_char_p, c_void_p),
    "ggml_backend_rpc_add_server": (c_void_p, c_char_p),
    "ggml_backend_rpc_start_server": (None, c_char_p, c_char_p, c_size_t, c_size_t, POINTER(c_void_p)),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_commit": (c_char_p,),
    "ggml_free": (None, c_void_p),
    "ggml_graph_n_nodes": (c_int, c_void_p),
    "ggml_graph_node": (c_void_p, c_void_p, c_int),
    "ggml_init": (c_void_p, InitParams),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_tensor_1d": (c_void_p, c_void_p, c_int, c_int64),
    "ggml_op_name": (c_char_p, c_int),
    "ggml_threadpool_free": (None, c_void_p),
    "ggml_threadpool_new": (c_void_p, POINTER(ThreadpoolParams)),
    "ggml_threadpool_params_default": (ThreadpoolParams, c_int),
    "gguf_init_from_file": (c_void_p, c_char_p, GgufParams),
    "llama_attach_threadpool": (None, c_void_p, c_void_p, c_void_p),
    "llama_graph_reserve": (c_void_p, c_void_p, c_uint32, c_uint32, c_uint32),
}


class _LazyBindings:
    """Binds each function of `_SIGNATURES` at its first use, so that a build without RPC fails only when it is used."""

    def bind_all(self) -> None:
        """Raises SetupError if the build lacks any function."""
        for name in _SIGNATURES:
            getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        address = _address_in_backend(name) if name in _IN_BACKENDS else _address_in_libraries(name)
        if not address:
            error_type = NoRpcError if "_rpc_" in name else SetupError
            raise error_type(
                f"This build of llama-cpp-python lacks {name}. Run `llmrun setup`, and in a program of your own, "
                "import llmrun.native before llama_cpp."
            )
        function = ctypes.CFUNCTYPE(*_SIGNATURES[name])(address)
        setattr(self, name, function)
        return function


def _address_in_backend(name: str) -> int | None:
    registry = ggml.ggml_backend_reg_by_name(_IN_BACKENDS[name])
    return ggml.ggml_backend_reg_get_proc_address(registry, name.encode()) if registry else None


def _address_in_libraries(name: str) -> int | None:
    for library, symbol in itertools.product(_libraries(), _MANGLED.get(name, [name])):
        if hasattr(library, symbol):
            return ctypes.cast(library[symbol], c_void_p).value
    return None


def _libraries() -> Iterator[ctypes.CDLL]:
    # The wheel holds two copies of each library, and opening ggml by name would map the one that llama doesn't use.
    yield llama.llama_cpp._lib
    if sys.platform == "win32":  # where a handle doesn't reach the library's dependencies
        yield from (ctypes.CDLL(str(path)) for name in ("*ggml.dll", "*ggml-base.dll") for path in FOLDER.glob(name))


ggml = _LazyBindings()


def _load_backends() -> None:
    """Loads the backends from the libraries' own folder, in a build where each is a library of its own.

    Several of llama.cpp's functions load them from the working folder if none is registered. So this runs at import,
    and raises SetupError rather than leave none.
    """
    has_linked_backends = hasattr(llama.llama_cpp._lib, "ggml_backend_cpu_reg") or ggml.ggml_backend_reg_count()
    if not has_linked_backends:
        ggml.ggml_backend_load_all_from_path(os.fsencode(FOLDER))
        if not ggml.ggml_backend_reg_by_name(b"CPU"):
            cause = load_fault(FOLDER, "cpu") or "none of its variants suits this processor"
            raise SetupError(f"llama.cpp's CPU backend can't be loaded: {cause}. Run `llmrun doctor`.")


_load_backends()


@functools.cache
def initialise() -> None:
    """Initialises llama.cpp's backends, once for the process."""
    llama.llama_backend_init()


def commit() -> str:
    """Returns the start of the hash of the commit that the loaded libraries were built from, or "unknown"."""
    # The source in llama-cpp-python's package always counts as changed, since some of its files are left out.
    return str(ggml.ggml_commit().decode()).removesuffix("-dirty")
