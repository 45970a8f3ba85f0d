"""One engine process, from the parent's side."""

from collections.abc import Iterator

from llmrun.child import Child
from llmrun.engine.protocol import Command, Event, Load, Ready
from llmrun.errors import EngineError, Error, KilledError, OutOfMemoryError, WorkerError
from llmrun.rpc import probe_each


class Engine:
    def __init__(self, load: Load) -> None:
        self._workers = load.plan.recipe.options.params.rpc
        self._child = Child("llmrun.engine")
        self._child.send(load)
        self._messages = self._child.messages()
        self.pid = self._child.pid

    def wait_ready(self) -> Ready:
        if isinstance(message := next(self._messages, None), Ready):
            return message
        error = self._end(message, "Check the load options and the file.")
        # A GPU's kernels take scratch memory in the first step, and abort or fail it where there is none.
        if isinstance(error, EngineError) and OutOfMemoryError.SIGNS.search(str(error)):
            raise OutOfMemoryError(str(error), "")
        raise error

    def events(self) -> Iterator[list[tuple[int, Event]]]:
        """Until the process ends, and then it raises why."""
        while isinstance(message := next(self._messages, None), list):
            yield message
        raise self._end(message, "The next request starts it again.")

    def send(self, id: int, command: Command) -> None:
        """Never blocks, and is safe in a finaliser."""
        self._child.send((id, command))

    def stop(self) -> None:
        self._child.stop()

    def _end(self, last_words: Error | None, advice: str) -> Error:
        if last_words:
            self.stop()
            return last_words
        cause = self._child.cause_of_death()
        if self._child.was_killed():
            return KilledError(f"The engine {cause} The next request starts it again.")
        # llama.cpp aborts when it loses a worker, and doesn't say which.
        if lost := [str(each) for each in probe_each(self._workers) if isinstance(each, WorkerError)]:
            return EngineError(f"The engine lost a worker. {' '.join(lost)} The next request loads the model again.")
        return EngineError(f"The engine {cause}\n{advice}")
