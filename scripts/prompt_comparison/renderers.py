"""Gets a chat's prompt from llmrun and from a real llama-server, with the same template. None is a refusal."""

import contextlib
import datetime
import hashlib
import json
from pathlib import Path

from benchmarks.client import ask
from benchmarks.servers import Server, llama_server

from llmrun.chat.chat_request import chat_request_of
from llmrun.chat.prompt_builder import build_chat_prompt
from llmrun.chat.template import ChatTemplate
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.errors import Error, TemplateError
from llmrun.store.gguf_header import Header
from prompt_comparison.chats import Body

_FLAGS = ("-c", "256", "-np", "1", "-ngl", "0", "--threads", "1", "--fit", "off", "--no-warmup", "--no-webui")


class Renderers(contextlib.ExitStack):
    """Renders with one template. llama-server starts when it is first needed, and its answers are kept for the day."""

    def __init__(self, programs: Path, model: Header, template: Path) -> None:
        super().__init__()
        self._programs = programs
        self._model = model
        self.template = template
        self._server: Server | None = None
        self.analysis = TemplateAnalysis(ChatTemplate.from_file(template, model.special_tokens))

    def llmrun(self, body: Body) -> str | None:
        try:
            return str(build_chat_prompt(self.analysis, chat_request_of(body["messages"], None, body)).prompt)
        except TemplateError:
            return None

    def llama_server(self, body: Body) -> str | None:
        asked = [str(datetime.date.today()), self._model.special_tokens, self.analysis.template.source, body]
        kept = self._programs.parent / "prompts" / hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(json.dumps(self._ask(body)), encoding="utf-8")
        prompt: str | None = json.loads(kept.read_bytes())
        return prompt

    def _ask(self, body: Body) -> str | None:
        flags = [*_FLAGS, "--chat-template-file", str(self.template)]
        try:
            self._server = self._server or self.enter_context(llama_server(self._programs, self._model.path, flags))
            return str(ask(self._server.port, "/apply-template", body)["prompt"])
        except Error:  # it won't start with this template, or it refuses the chat
            return None
