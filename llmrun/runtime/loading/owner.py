"""Names what loading code may know of a model's supervisor."""

from collections.abc import Callable
from typing import Protocol

from llmrun.cluster.client.registry import WorkerRegistry
from llmrun.runtime.lifecycle.messages import Action, Message, Sink
from llmrun.runtime.lifecycle.state import State


class Owner(Protocol):
    """The supervisor of a model. Any thread may read its state and post to it."""

    name: str
    is_pinned: bool
    registry: WorkerRegistry

    @property
    def state(self) -> State: ...

    def check_process(self) -> None: ...

    def post(self, message: Message) -> None: ...

    def start(self, action: Action, sink: Sink) -> Callable[[], None]: ...
