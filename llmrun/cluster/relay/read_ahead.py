"""This module finds, in the graphs that go to a worker, the hidden rows that llama.cpp will read after them.

Where this machine has the output layer, llama.cpp waits for that layer's input, computes, and only then asks for the
hidden rows. Asking for both at once saves a round trip for each step and each draft token.
"""

import struct
from collections.abc import Collection

from llmrun.cluster.relay.link import Answer
from llmrun.rpc import frames
from llmrun.rpc.protocol import Command

_GRAPH_HEAD = struct.Struct("<IQ")  # both requests to compute begin with the device's index and the graph's id
_MOST_GRAPHS = 64


class ReadAhead:
    """Holds what one worker's latest graph will be asked for, and the answers to what has been asked early."""

    def __init__(self) -> None:
        self._reads_by_graph: dict[bytes, list[bytes]] = {}  # the most recently used last
        self._expected: list[bytes] = []
        self._answers: dict[bytes, Answer] = {}

    def note_graph(self, command: int, body: bytes, names: Collection[bytes]) -> None:
        """Notes a request to compute. `names` are of the tensors that are known to be read for hidden rows."""
        graph = body[: _GRAPH_HEAD.size]
        if command == Command.GRAPH_COMPUTE:
            tensors = (frames.named_tensor_in(body, name) for name in names)
            self._expected = [frames.whole_read(tensor) for tensor in tensors if tensor]
        else:
            self._expected = self._reads_by_graph.pop(graph, [])
        if self._expected:
            self._reads_by_graph[graph] = self._expected
            if len(self._reads_by_graph) > _MOST_GRAPHS:
                del self._reads_by_graph[next(iter(self._reads_by_graph))]

    def forget(self) -> None:
        """Drops all that is expected, as after any request that may change the worker's tensors."""
        self._expected = []
        self._answers = {}

    def take_expected(self) -> list[bytes]:
        """Returns the bodies of the reads that are expected, once."""
        expected = self._expected
        self._expected = []
        return expected

    def add(self, body: bytes, answer: Answer) -> None:
        self._answers[body] = answer

    def take(self, body: bytes) -> Answer | None:
        """Returns the answer to a read, if that very read has been asked early."""
        return self._answers.pop(body, None)
