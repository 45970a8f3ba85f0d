"""Editors and mypy know every keyword, and an error names the counterpart of one of llama-cpp-python's."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

import llmrun
from llmrun.chat.chat_request import CHAT_OPTIONS, FORMAT_OPTIONS
from llmrun.config.counterparts import check_keywords
from llmrun.config.load_options import OPTION_NAMES
from llmrun.config.sampling_params import DEFAULTABLE, SETTINGS
from llmrun.runtime import keywords

PROGRAM = """
from typing import Any, Literal, assert_type
from pydantic import BaseModel, TypeAdapter
import llmrun

class City(BaseModel):
    name: str

model = llmrun.load("m.gguf", context=4096, memory={"CUDA0": "6G"}, devices=["CUDA0"], reasoning="low")
assert_type(model.chat("Hi", schema=City, temperature=0, logit_bias={5: False}).value, City)
assert_type(model.stream("Hi", schema=list[City]).reply().value, list[City])
assert_type(model.complete("Hi", schema=TypeAdapter(int)).value, int)
assert_type(llmrun.connect().chat_many(["Hi"], schema=City)[0].value, City)
assert_type(model.chat("Hi", schema={"type": "object"}).value, Any)
assert_type(model.chat("Hi").value, Any)
model.chat("Hi", schema=Literal["yes", "no"])
assert_type(model.chat("Hi", schema=TypeAdapter[int | None](int | None)).value, int | None)
model.chat("Hi", schema=City | None, logits_processors=[lambda tokens, logits: logits])
reply: llmrun.Reply = model.chat("Hi")
llmrun.load("m.gguf", contxt=4096)  # wrong
llmrun.plan("m.gguf", context="long")  # wrong
llmrun.Pool(n_ctx=5)  # wrong
llmrun.Pool(sampling={"temprature": 1})  # wrong
model.chat("Hi", temprature=0)  # wrong
model.complete("Hi", tools=[])  # wrong
model.count_tokens("Hi", seed=1)  # wrong
model.chat("Hi", schema=City).value.nam  # wrong
"""


@pytest.mark.parametrize(
    ("typed", "declared"),
    [
        (keywords.LoadKeywords, OPTION_NAMES),
        (keywords.SamplingDefaults, DEFAULTABLE),
        (keywords.CompletionKeywords, [*SETTINGS, *FORMAT_OPTIONS, "logits_processors"]),
        (keywords.PromptKeywords, CHAT_OPTIONS),
        (keywords.ChatKeywords, [*SETTINGS, *CHAT_OPTIONS, "logits_processors"]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_typed_keywords_are_the_declared_ones(typed, declared):
    assert set(typed.__annotations__) == set(declared) - {"schema"}


@pytest.mark.slow
def test_mypy_knows_a_replys_value_and_catches_a_wrong_keyword(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--platform=linux", tmp_path / "program.py"]  # as `scripts/test` caches it
    output = subprocess.run(command, cwd=Path(llmrun.__file__).parents[1], capture_output=True, text=True).stdout
    wrong_lines = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert {int(each) for each in re.findall(r"program\.py:(\d+): error", output)} == wrong_lines, output


@pytest.mark.parametrize(
    ("function", "known"),
    [
        (llama_cpp.Llama.__init__, OPTION_NAMES),
        (llama_cpp.Llama.create_completion, [*SETTINGS, *FORMAT_OPTIONS, "prompt", "suffix"]),
        (llama_cpp.Llama.create_chat_completion, [*SETTINGS, *CHAT_OPTIONS, "messages"]),
    ],
    ids=["load", "complete", "chat"],
)
def test_each_keyword_of_llama_cpp_pythons_is_ours_or_is_explained(function, known):
    for name in inspect.signature(function).parameters.keys() - {"self", "kwargs", *known}:
        with pytest.raises(llmrun.ArgumentError, match=r"but (llama-cpp-python's|a sampling setting)"):
            check_keywords("keyword", [name], known)


@pytest.mark.parametrize("function", [llmrun.load, llmrun.plan, llmrun.Pool])
def test_the_error_names_the_counterpart(function):
    with pytest.raises(llmrun.ArgumentError, match=r"'n_ctx' .* In llmrun it is context"):
        function(n_ctx=4096)
