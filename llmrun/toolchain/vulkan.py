"""This module finds the parts of the Vulkan SDK that ggml's build needs. Linux distributions package each apart."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_SYSTEM_PREFIXES = ("/usr", "/usr/local", "/opt/homebrew")
_PREFIX_VARIABLES = ("VULKAN_SDK", "CMAKE_PREFIX_PATH", "CONDA_PREFIX")
_LOCATING_ARGUMENT = re.compile(r"Vulkan_|SPIRV|CMAKE_(PREFIX_PATH|INCLUDE_PATH|LIBRARY_PATH|TOOLCHAIN_FILE)")
_PACKAGES = (
    "`apt install glslc libvulkan-dev spirv-headers`, "
    "`dnf install glslc vulkan-headers vulkan-loader-devel spirv-headers-devel`, or LunarG's Vulkan SDK"
)
_NEEDED_EXTENSION = b"VK_EXT_layer_settings"
_NEWER_HEADERS = "newer headers of Vulkan than Debian 12's (LunarG's Vulkan SDK, named in VULKAN_SDK)"


class _Part(NamedTuple):
    name: str  # in words for the user
    patterns: tuple[str, ...]  # under an installation prefix; any one of them will do


# Windows' SDK capitalises its folders, but matching there ignores case.
_PARTS = (
    _Part("Vulkan's headers", ("include/vulkan/vulkan.hpp",)),
    _Part("Vulkan's library", ("lib*/libvulkan.so", "lib/*/libvulkan.so", "lib/libvulkan.d*", "lib/vulkan-1.lib")),
    _Part("SPIR-V's headers", ("include/spirv/unified1/spirv.hpp", "include/spirv-headers/spirv.hpp")),
)


def missing_parts(glslc: str | None) -> str | None:
    """Returns what a build would lack and how to install it, in words, or None. `glslc` is that program's path."""
    prefixes = _prefixes(glslc)
    missing = [] if glslc else ["glslc"]
    for part in _PARTS:
        if not any(any(prefix.glob(pattern)) for prefix in prefixes for pattern in part.patterns):
            missing.append(part.name)
    if not missing:
        return None if _has_recent_headers(prefixes) else _NEWER_HEADERS
    *others, last = missing
    names = f"{', '.join(others)} and {last}" if others else last
    return f"{names} ({_PACKAGES})"


def is_located_by(cmake_args: Iterable[str]) -> bool:
    """True if these arguments have CMake look for the SDK's parts in places of their own."""
    return any(map(_LOCATING_ARGUMENT.search, cmake_args))


def _has_recent_headers(prefixes: list[Path]) -> bool:
    """True unless the first headers that CMake would find lack an extension that ggml's source uses."""
    headers = (prefix / "include/vulkan/vulkan_core.h" for prefix in prefixes)
    return next((_NEEDED_EXTENSION in each.read_bytes() for each in headers if each.exists()), True)


def _prefixes(glslc: str | None) -> list[Path]:
    """Returns the folders in which CMake looks for headers and libraries."""
    named = [folder for name in _PREFIX_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep) if folder]
    beside_glslc = [Path(glslc).parent.parent] if glslc else []
    return [*map(Path, (*named, *_SYSTEM_PREFIXES)), *beside_glslc]
