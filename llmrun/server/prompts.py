"""Reads a prompt, or a text to embed, in each of the forms that OpenAI and llama-server take."""

from typing import Any

from llmrun import ArgumentError, Model
from llmrun.config import checks
from llmrun.server import limits
from llmrun.server.request_fields import supported_fields


def prompts_of(model: Model, name: str, value: object, max_count: int) -> list[Any]:
    """Returns a text or a list of token ids for each prompt, which the Python API then checks. It may block.

    A prompt is a text, a list of ids, a list that mixes the two, or an object that wraps one. A list with no id in it
    holds several prompts.
    """
    entries: list[Any] = value if isinstance(value, list) and int not in map(type, value) else [value]
    if not 0 < len(entries) <= max_count:
        raise ArgumentError(f"{name} lists {len(entries)} texts. Send at least 1, and {max_count} at most.")
    prompts = [_unwrapped(name, each) if isinstance(each, dict) else each for each in entries]
    check_size(name, [text for each in prompts for text in _texts_in(each)])
    return [tokens_of(model, name, each, add_special=True) if _texts_in(each) else each for each in prompts]


def tokens_of(model: Model, name: str, parts: list[Any], *, add_special: bool, parse_special: bool = True) -> list[int]:
    """Returns the ids of a list of texts and ids. As in llama-server, `add_special` applies to a text that is first."""
    check_size(name, _texts_in(parts))
    tokens = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            tokens += model.tokenize(part, add_special=add_special and index == 0, parse_special=parse_special)
        else:
            tokens.append(checks.integer(f"A token id in {name}", part, 0))
    return tokens


def _texts_in(prompt: object) -> list[str]:
    return [each for each in prompt if isinstance(each, str)] if isinstance(prompt, list) else []


def check_size(name: str, texts: list[str]) -> None:
    """Bounds the texts that are tokenised before the request is submitted, each in a call to the engine."""
    if len(texts) > limits.TEXTS or sum(map(len, texts)) > limits.TOKENIZED_LENGTH:
        raise ArgumentError(
            f"{name} may have {limits.TEXTS:,} texts to tokenise at most, of {limits.TOKENIZED_LENGTH:,} characters "
            "in all. Send less at a time."
        )


def check_choices(count: int) -> None:
    """Bounds the choices of all of a request's prompts together."""
    if count > limits.CHOICES:
        raise ArgumentError(f"That asks for {count} choices in all. Ask for {limits.CHOICES} at most.")


def _unwrapped(name: str, prompt: dict[str, Any]) -> Any:
    """Returns the `prompt_string` of an object, or the joined text parts of its `content`."""
    fields = supported_fields(prompt, ("prompt_string", "content"), unsupported={"multimodal_data": ([],)}, where=name)
    if "prompt_string" in fields:
        return fields["prompt_string"]
    parts = fields.get("content")
    if not isinstance(parts, list) or not all(isinstance(each, dict) and each.get("type") == "text" for each in parts):
        raise ArgumentError(f"An object in {name} needs a `prompt_string`, or a `content` that lists parts of text.")
    known = (supported_fields(each, ("type", "text"), where=f"{name}.content[]") for each in parts)
    return "".join(checks.text(f"A part's text in {name}", each.get("text")) for each in known)
