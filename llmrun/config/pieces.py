"""Lists the sizes of piece in which a prompt may be read over workers, for the planner and the engine alike."""

_LEAST_TOKENS = 4
# On a CPU, ggml's flash attention is several times slower for a step with fewer tokens than its tile. That shows only
# deep in a context, which the steps that are timed at a load don't reach.
ATTENTION_TILE_TOKENS = 64
_DEEP_TOKENS = 512


def piece_sizes(unread_tokens: int, prompt_tokens: int, most_tokens: int) -> list[int]:
    """Returns `most_tokens`, and then the powers of two below it that are worth trying, largest first.

    They are few, since each new size of step sends the workers another graph.
    """
    is_tiled = prompt_tokens >= _DEEP_TOKENS and unread_tokens >= ATTENTION_TILE_TOKENS
    least_tokens = ATTENTION_TILE_TOKENS if is_tiled else _LEAST_TOKENS
    powers = (2**exponent for exponent in reversed(range(most_tokens.bit_length())))
    return [most_tokens, *(tokens for tokens in powers if least_tokens <= tokens < most_tokens)]
