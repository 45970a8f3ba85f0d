"""Names the architectures that llama.cpp treats unlike the others, where none of its calls tells.

`scripts/archs` shows whether a newer llama.cpp needs more of them here.
"""

# The graph ignores which tokens want logits, so a call gets those of its first tokens.
IGNORE_CHOSEN_OUTPUTS = frozenset({"cogvlm"})

# With several sequences in a ubatch, the graph mixes their tokens up and writes their states out of bounds.
MIX_UP_SEQUENCES = frozenset({"plamo2"})

# A partial state holds all layers, so `WindowPool` can't trim the windows alone. They keep the whole context.
LACK_PARTIAL_WINDOWS = frozenset({"dots3note"})

# Attention is sparse, as it was trained, only if the context has a single sequence. Otherwise it is dense.
SPARSE_ONLY_ALONE = frozenset({"minimax-m3"})
