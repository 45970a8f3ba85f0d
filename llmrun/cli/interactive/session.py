"""Holds one run of `llmrun chat`: its model, its conversation, and the file that this is saved to."""

from collections.abc import Callable
from typing import Any

from llmrun import Reply, Stream
from llmrun.cli.interactive.conversation import Conversation
from llmrun.cli.interactive.model_source import ModelSource, load
from llmrun.cli.interactive.saved_chats import AutoSaver
from llmrun.cli.output import say
from llmrun.runtime.remote.model import RemoteModel
from llmrun.store.references import absolute_if_path


class ChatSession:
    """Owns the model until `close`. Only the main thread uses it."""

    def __init__(self, source: ModelSource, conversation: Conversation, saver: AutoSaver, is_resumed: bool) -> None:
        self.source = source
        self.conversation = conversation
        self.saver = saver
        self.model, self._preset_system = source.open(conversation.model)
        if conversation.model:
            conversation.model = absolute_if_path(conversation.model)
        if conversation.system is None and not is_resumed:
            conversation.system = self._preset_system

    def close(self) -> None:
        self.model.close()

    def save(self) -> None:
        self.saver.save(self.conversation)

    def request_options(self) -> dict[str, Any]:
        """Returns the options for the template. One that is for reasoning is left out for a model that has none."""
        options = dict(self.conversation.template_options)
        if "reasoning" in options and "thinking" not in self.model.info().capabilities:
            del options["reasoning"]
        return options

    def reply(self, show: Callable[[Stream], None]) -> Reply:
        """Answers the unanswered question, and adds the turn unless it was cancelled before any text."""
        conversation = self.conversation
        options = self.request_options()
        assert conversation.unanswered
        messages = [conversation.unanswered]
        if conversation.messages:
            messages, dropped = conversation.fit(self.model, **options)
            if dropped:
                say(
                    f"The conversation has outgrown the context of {self.model.context} tokens: dropping the oldest "
                    f"{dropped} turn(s). The saved chat still has them."
                )
        with self.model.stream(messages, system=conversation.system, **options, **conversation.settings) as stream:
            show(stream)
            reply = stream.reply()
        if reply.text or reply.finish_reason != "cancelled":
            conversation.answer(reply.text)
        return reply

    def switch_model(self, reference: str) -> None:
        """Goes on with another model. If that can't be loaded, it raises and the old one stays."""
        model, system = self.source.open_another(reference)
        try:
            if not isinstance(self.model, RemoteModel):
                self.model.unload(timeout=None)  # the new one may need its memory
            load(model)
        except BaseException:
            model.close()
            raise
        self.model.close()
        self.model = model
        self.conversation.model = absolute_if_path(reference)
        self.conversation.show_all()
        if self.conversation.system == self._preset_system:
            self.conversation.system = system
        self._preset_system = system
