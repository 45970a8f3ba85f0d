"""llama_cpp, and the functions of ggml that it leaves unbound."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from llmrun.errors import SetupError

try:
    import llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    raise SetupError(f"llama-cpp-python can't be loaded: {error}. Delete .venv and use scripts/run.") from error

llama: Any = llama_cpp


class DeviceProps(ctypes.Structure):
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
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_dev_backend_reg": (c_void_p, c_void_p),
    "ggml_backend_dev_buffer_type": (c_void_p, c_void_p),
    "ggml_backend_dev_by_name": (c_void_p, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_get_props": (None, c_void_p, POINTER(DeviceProps)),
    "ggml_backend_dev_name": (c_char_p, c_void_p),
    "ggml_backend_reg_dev_count": (c_size_t, c_void_p),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_reg_name": (c_char_p, c_void_p),
    "ggml_backend_rpc_add_server": (c_void_p, c_char_p),
    "ggml_backend_rpc_start_server": (None, c_char_p, c_char_p, c_size_t, c_size_t, POINTER(c_void_p)),
    "ggml_threadpool_new": (c_void_p, POINTER(ThreadpoolParams)),
    "ggml_threadpool_params_default": (ThreadpoolParams, c_int),
    "llama_attach_threadpool": (None, c_void_p, c_void_p, c_void_p),
}


class _Unbound:
    def __getattr__(self, name: str) -> Any:
        for library in _libraries():
            if hasattr(library, name):
                function = library[name]  # a fresh object, so the bindings' own signatures stay as they are
                function.restype, *function.argtypes = _SIGNATURES[name]
                setattr(self, name, function)
                return function
        raise SetupError(
            f"This build of llama-cpp-python lacks {name}; workers need one made with -DGGML_RPC=ON. "
            "scripts/run makes such a build."
        )


def _libraries() -> Iterator[ctypes.CDLL]:
    # The wheel holds two copies of each library, and opening ggml by name would map the one that llama doesn't use.
    handle = llama.llama_cpp._lib
    yield handle
    if sys.platform == "win32":  # where a handle doesn't reach the library's dependencies
        yield from (ctypes.CDLL(str(path)) for path in Path(handle._name).parent.glob("*ggml*.dll"))


ggml = _Unbound()


@functools.cache
def initialise() -> None:
    llama.llama_backend_init()
