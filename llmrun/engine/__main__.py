"""This is the engine process. It receives a `Load`, and sends `Ready` and then lists of events.

The main thread is the decode thread. Another takes the parent's commands, and with workers more run the relay.
If the process ends over an `Error`, that is its last message.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from llmrun.errors import Error
from llmrun.system.child_process import Parent, leave
from llmrun.toolchain import aligned_new

# The decode thread waits this long for the interpreter whenever another thread is computing.
_SWITCH_INTERVAL_S = 0.0005


def main(parent: Parent) -> NoReturn:
    aligned_new.preload()
    from llmrun.engine.bootstrap import start  # raises SetupError if llama.cpp can't be loaded

    load = parent.receive()
    engine = start(load, parent.send, lambda error: _exit_over(parent, error))
    parent.on_arrival = lambda message: engine.input_processor.on_arrival(*message)
    parent.send(engine.ready)

    def take_commands() -> NoReturn:
        while True:
            id, command = parent.receive()
            engine.input_processor.handle(id, command)

    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    _start_thread(parent, take_commands)
    engine.loop.run()
    leave(0)


def _start_thread(parent: Parent, function: Callable[[], NoReturn]) -> None:
    threading.Thread(target=_exit_on_failure, args=(parent, function), daemon=True).start()


def _exit_on_failure(parent: Parent, function: Callable[[], NoReturn]) -> NoReturn:
    """Runs a thread's function. A fault ends the process, so that the parent starts another and no request hangs."""
    try:
        function()
    except Error as error:
        _exit_over(parent, error)
    except BaseException:
        traceback.print_exc()
    leave(1)


def _exit_over(parent: Parent, error: Error) -> NoReturn:
    parent.send(error)
    leave(1)


if __name__ == "__main__":
    _parent = Parent()
    _exit_on_failure(_parent, lambda: main(_parent))
