from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun.engine.detokenizer import Detokenizer
from llmrun.engine.stop_strings import StopStrings
from llmrun.outputs import Logprob

ALPHABET = "ab 한😀"


def run(pieces, stops):
    stop_strings = StopStrings(stops)
    stream = Detokenizer(stop_strings)
    texts = []
    logprobs = []
    for index, piece in enumerate(pieces):
        text, released = stream.feed(piece, Logprob(index, piece, 0.0), last=index == len(pieces) - 1)
        texts.append(text)
        logprobs += [each.bytes for each in released]
        if stop_strings.found:
            break
    return texts, logprobs


@settings(max_examples=500, derandomize=True)
@given(st.text(ALPHABET, min_size=1), st.text(ALPHABET, min_size=1, max_size=4), st.integers(1, 5))
def test_however_the_bytes_are_cut_the_text_ends_before_the_stop(text, stop, size):
    data = text.encode()
    texts, _ = run([data[at : at + size] for at in range(0, len(data), size)], [stop])
    assert "".join(texts) == text.partition(stop)[0]


def test_text_is_held_only_while_it_could_become_a_stop():
    assert run([b"one <", b"/", b"b> <", b"/s"], ["</s>", "zz"])[0] == ["one ", "", "</b> ", "</s"]


def test_logprobs_give_away_no_token_of_a_stop():
    assert run([b"one", b" <", b"/s", b">", b"more"], ["</s>"]) == (["one", " ", "", ""], [b"one", b" <"])


def test_a_bad_byte_is_replaced_and_an_unfinished_character_is_dropped():
    assert run([b"a\xff", b"b", "😀".encode()[:3]], [])[0] == ["a�", "b", ""]
