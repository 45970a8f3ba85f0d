"""The engine process. It sends Ready, then lists of events; or, as its last words, an Error."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from llmrun.engine.step_deadline import StepDeadline
from llmrun.engine.watchdog import read_signs, watch
from llmrun.errors import Error
from llmrun.system.child_process import Parent, leave
from llmrun.toolchain import aligned_new


def main(parent: Parent) -> NoReturn:
    aligned_new.preload()
    from llmrun.engine.bootstrap import start  # raises SetupError if llama.cpp can't be loaded

    def watch_workers() -> NoReturn:
        raise watch(step_deadline, load.patience, read_signs)

    load, step_deadline = parent.receive(), StepDeadline()
    if load.plan.recipe.workers:
        threading.Thread(target=run_to_the_end, args=(parent, watch_workers), daemon=True).start()
    loop, intake, ready = start(load, parent.send, step_deadline)
    parent.on_arrival = lambda message: intake.hurry(*message)
    parent.send(ready)

    def take_commands() -> NoReturn:
        while True:
            intake.handle(*parent.receive())

    # The decode thread waits this long for the interpreter whenever the other thread is computing.
    sys.setswitchinterval(0.0005)
    threading.Thread(target=run_to_the_end, args=(parent, take_commands), daemon=True).start()
    loop.run()


def run_to_the_end(parent: Parent, function: Callable[[], NoReturn]) -> NoReturn:
    """A fault in any thread ends the process, so that the parent starts another and no request hangs."""
    try:
        function()
    except Error as error:
        parent.send(error)
    except BaseException:
        traceback.print_exc()
    leave(1)


if __name__ == "__main__":
    _parent = Parent()
    run_to_the_end(_parent, lambda: main(_parent))
