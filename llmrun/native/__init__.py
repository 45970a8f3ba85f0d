"""The only importer of llama_cpp. It owns every pointer, and checks whatever C would abort on.

`to_c` is public, for programs that drive llama_cpp's C API themselves. The rest runs in llmrun's child processes.
"""

from llmrun.native.model_params import OwnedParams, to_c

__all__ = ["OwnedParams", "to_c"]
