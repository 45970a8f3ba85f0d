"""What one server takes on. docs/limits.md has these with the others."""

from llmrun.config.units import KIB, MIB

HEAD_BYTES = 64 * KIB  # a request's line and headers
BODY_BYTES = 32 * MIB
# Parsing takes far more memory for a value than for its text. These are counted in the whole body, strings included.
BODY_BRACKETS, BODY_COMMAS = 2**19, 2**21

OPEN_REQUESTS = 1024
OPEN_BODY_BYTES = 256 * MIB  # of all of those together
SMALL_BODY_BYTES = 64 * KIB  # which is taken even beyond that

CHOICES = 1024  # of all the prompts of one request
BIASES = 2**18  # likewise
TEXTS = 8192  # to embed or rerank
TOKENIZED_LENGTH = 2**22  # characters

SILENCE_S = 60  # of a client that should be sending its request, or reading the reply
# In tokens and their top log probabilities: one request's replies, and what a stalled client has not read of them.
REPLY, BACKLOG = 2**20, 2**17
