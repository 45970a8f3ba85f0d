"""Runs the server in this process, with a script in place of the engine. Checks and templates are the real ones."""

import contextlib
import socket
import threading
from dataclasses import dataclass

import httpx
import pytest
import uvicorn

import llmrun
from llmrun.engine.protocol import Accepted, Failed, Finish, Generate, Step
from llmrun.runtime.supervisor import Supervisor
from llmrun.server.access import Access
from llmrun.server.app import create_app
from tests.support import templates, tiny

SCRIPT = "<think>Both.</think>One moment.<call><fn=f><arg=a>\nOslo\n</arg></fn></call><call><fn=f></fn></call>"
ORIGIN = "https://friend.example"

_SWITCHES = "{{ note }}{% if enable_thinking is false %}[off]{% endif %}[{{ reasoning_effort }}]"


@dataclass
class ScriptedServer:
    url: str
    client: httpx.Client
    commands: list[Generate]  # that the engine would have got


@contextlib.contextmanager
def scripted_server(folder):
    """Serves `m`, `plain`, which can't reason, and `keen`, which has defaults. A prompt with "Fail" in it fails."""
    commands = []

    def submit(supervisor, render, sink):
        command, outline = render(supervisor.state.spec)
        commands.append(command)
        sink(outline)
        sink(Accepted(5))
        for letter in SCRIPT:
            sink(Step(0, 1, letter, (), None))
        failure = Failed(llmrun.EngineError("It broke."))
        sink(failure if "Fail" in command.prompt else Step(0, 2, "", (), Finish("stop", 0, 1, 1)))
        return lambda: None

    tiny.write("llama", folder / "m.gguf", _SWITCHES + templates.source("xml"))
    tiny.write("llama", folder / "plain.gguf")
    (folder / "presets.toml").write_text(
        "default = 'm'\n[presets.m]\nmodel = 'm.gguf'\n[presets.plain]\nmodel = 'plain.gguf'\n"
        "[presets.keen]\nmodel = 'm.gguf'\nload = { reasoning = 'high', reasoning_budget = 500 }\n"
    )
    with pytest.MonkeyPatch.context() as patch, llmrun.Pool("m", presets=folder / "presets.toml") as pool:
        patch.setattr(Supervisor, "submit", submit)
        with client_of_server(pool, Access(origins=[ORIGIN])) as client:
            yield ScriptedServer(str(client.base_url), client, commands)


@contextlib.contextmanager
def client_of_server(pool, access):
    """Serves the pool on a thread, and yields a client that has its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(create_app(pool, access), log_config=None, ws="none", loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
