"""Checks texts against the grammar of a turn, on a vocabulary of bytes."""

import json

from llmrun import ArgumentError
from llmrun.chat.output_parser import OutputParser
from llmrun.chat.prompt_builder import build_chat_prompt
from llmrun.chat.template import ChatTemplate
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.engine.sample.grammar_matcher import Grammars
from llmrun.runtime.inputs import chat_request_of
from tests.support.fakes import FakeVocabulary

GRAMMARS = Grammars(FakeVocabulary())


def habits_of(source):
    return TemplateAnalysis(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}))


def turn_of(analysis, messages="Hello", **options):
    return build_chat_prompt(analysis, chat_request_of(messages, None, options))


def grammar_of(turn):
    return GRAMMARS.compile(turn.constraint, turn.outline.markers).copy()


def allows(turn, text):
    """As a whole reply."""
    grammar = grammar_of(turn)
    try:
        for token in (*text.encode(), 256):
            grammar.accept(token)
    except ArgumentError:
        return False
    return True


def read(turn, text, step=1):
    """The reasoning, the text and the calls, when the reply comes in pieces of that length."""
    reader = OutputParser(turn.outline)
    parts = [*(reader.feed(text[at : at + step]) for at in range(0, len(text), step)), reader.feed("", "stop")]
    pieces = [piece for each in parts for piece in each.calls]
    calls = [
        (first.name, json.loads("".join(each.arguments for each in pieces if each.index == first.index)))
        for first in pieces
        if first.name
    ]
    return "".join(each.reasoning for each in parts), "".join(each.text for each in parts), calls
