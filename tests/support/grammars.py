"""Checks texts against the grammar and the parser of a prepared prompt, on a vocabulary of bytes."""

import json

from llmrun import ArgumentError
from llmrun.chat.chat_request import chat_request_of
from llmrun.chat.output_parser import OutputParser
from llmrun.chat.prompt_builder import build_chat_prompt
from llmrun.chat.template import ChatTemplate
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.engine.sample.grammar_compiler import GrammarCompiler
from tests.support.fakes import FakeVocabulary

GRAMMARS = GrammarCompiler(FakeVocabulary())


def analysis_of(source):
    return TemplateAnalysis(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}))


def prepare(analysis, messages="Hello", **options):
    return build_chat_prompt(analysis, chat_request_of(messages, None, options))


def grammar_of(prepared):
    return GRAMMARS.compile(prepared.constraint, prepared.outline.markers).copy()


def allows(prepared, text):
    """Returns whether the grammar allows the text as a whole reply."""
    grammar = grammar_of(prepared)
    try:
        for token in (*text.encode(), 256):
            grammar.accept(token)
    except ArgumentError:
        return False
    return True


def read(prepared, text, step=1):
    """Returns the reasoning, the text and the calls, when the reply comes in pieces of that length."""
    parser = OutputParser(prepared.outline)
    parts = [*(parser.feed(text[at : at + step]) for at in range(0, len(text), step)), parser.feed("", "stop")]
    pieces = [piece for each in parts for piece in each.calls]
    calls = [
        (first.name, json.loads("".join(each.arguments for each in pieces if each.index == first.index)))
        for first in pieces
        if first.name
    ]
    return "".join(each.reasoning for each in parts), "".join(each.text for each in parts), calls
