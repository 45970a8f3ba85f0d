"""Jump-forward decoding drafts the tokens that a request's grammar forces, such as the keys of a schema."""

from collections.abc import Mapping, Sequence

from llmrun.engine.request import Request
from llmrun.engine.spec_decode.proposer import Proposer


class JumpForwardProposer(Proposer):
    """A proposer without state, whose drafts are sure to be accepted, or nearly so.

    A model that spells a tool call in another way than the usual costs one wrong draft, and then gets only forced ones.
    """

    def chances(self, request: Request, most: int) -> list[float]:
        return [1.0] * min(most, len(request.expected_tokens))

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        return {request: request.expected_tokens[:count] for request, count in counts.items()}
