"""Sets how much one server takes on. docs/limits.md lists these limits for users."""

from llmrun.config.units import KIB, MIB

HEAD_BYTES = 64 * KIB  # a request's line and headers
BODY_BYTES = 64 * MIB
# Parsing takes far more memory for a value than for its text. These are counted in the whole body, strings included.
BODY_BRACKETS = 2**19  # and keys
BODY_COMMAS = 2**21

OPEN_REQUESTS = 1024
OPEN_BODY_BYTES = 256 * MIB  # of all open requests together
SMALL_BODY_BYTES = 64 * KIB  # a body of this size is accepted even beyond OPEN_BODY_BYTES

CHOICES = 1024  # of all the prompts of one request
BIASES = 2**18  # entries of logit_bias, counted once for each prompt
TEXTS = 8192  # to embed or rerank
TOKENIZED_LENGTH = 2**22  # characters

SILENCE_S = 60  # of a client that should be sending its request, or reading the reply
# Each top log probability counts as a token in these.
REPLY_TOKENS = 2**20  # in all the replies to one request
BACKLOG_TOKENS = 2**17  # that a stalled client has not read
PROMPT_LOGPROBS = 2**17  # of a connected Model's prompt, which come in one event
