# Included right after llama.cpp's project(). The bindings force libllama-common on and never load it;
# it is half of the build. A normal variable hides their cache entry.
set(LLAMA_BUILD_COMMON OFF)

# They force Metal on too.
if(LLMRUN_NO_METAL)
    set(GGML_METAL OFF)
endif()
