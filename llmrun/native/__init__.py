"""The wrappers of llama.cpp live here. Nothing else imports llama_cpp, and nothing here knows of the engine.

They own every pointer, and check whatever C would abort on. `to_c` is public, for programs that drive llama_cpp's
C API themselves. The rest runs only in llmrun's child processes.
"""

from llmrun.native.model_params import OwnedParams, to_c

__all__ = ["OwnedParams", "to_c"]
