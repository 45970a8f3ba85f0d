import pytest

from llmrun import ArgumentError
from llmrun.cli.interactive.conversation import Conversation

FORMAT_1 = """{"version": 1, "system": "Be brief.", "settings": {"stop": ["x"]},
"messages": [{"role": "user", "content": "é?"}, {"role": "assistant", "content": "ok"}]}"""


class Counter:
    """A model whose tokens are characters."""

    context = 100

    def count_tokens(self, messages, system):
        return len(system or "") + sum(len(message["content"]) for message in messages)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_of_format_1_opens_and_saves(tmp_path, encoding):
    (path := tmp_path / "chat.json").write_text(FORMAT_1, encoding)
    Conversation.load(path).save(path)
    chat = Conversation.load(path)
    assert (chat.system, chat.settings, chat.messages[0]["content"]) == ("Be brief.", {"stop": ["x"]}, "é?")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "not valid JSON"),
        ("[]", "no version"),
        ('{"version": 2}', "upgrade"),
        (FORMAT_1.replace("user", "usr"), "role must be"),
        (FORMAT_1.replace("stop", "stpo"), "Did you mean 'stop'"),
    ],
)
def test_another_file_is_neither_loaded_nor_overwritten(tmp_path, content, message):
    (path := tmp_path / "file").write_text(content, encoding="utf-8")
    with pytest.raises(ArgumentError, match=message):
        Conversation.load(path)
    with pytest.raises(ArgumentError, match="not a saved chat"):
        Conversation().save(path)
    assert path.read_text(encoding="utf-8") == content


def test_the_oldest_turns_are_dropped_from_the_prompt_alone():
    chat = Conversation("s" * 10)
    for turn in "abcd":
        chat.ask(turn * 10)
        chat.answer(turn * 10)
    chat.ask("q" * 10)
    messages, dropped = chat.fit(Counter())
    assert ([message["content"][0] for message in messages], dropped, len(chat.messages)) == (["d", "d", "q"], 3, 8)
    assert chat.fit(Counter()) == (messages, 0)
