"""Drafts the tokens that a request's grammar forces, which are sure to be accepted."""

from collections.abc import Collection, Mapping, Sequence

from llmrun.engine.request import Request


class JumpForwardProposer:
    def chances(self, request: Request, most: int) -> list[float]:
        return [1.0] * min(most, len(request.forced))

    def seconds(self, counts: Mapping[Request, int]) -> float:
        return 0

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        return {request: request.forced[:count] for request, count in counts.items()}

    def follow(self, running: Collection[Request]) -> None:
        pass

    def flush(self) -> None:
        pass
