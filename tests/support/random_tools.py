"""Makes random JSON Schemas, each with a value that it allows."""

import json
import random

_KEYS = ("path", "path2", "limit", "dry-run", "user.name", "größe", "item", "type", "name", "arguments", "a b", "x:y")
_FRAGMENTS = (
    *("a", "Zürich", "日本", "😀", "7", "true", "None", " ", "  ", "\n", "\n\n", "\t", "/", "\x7f"),
    *('"', "'", "\\", "\\n", "<b>", "</b>", "&amp;", "{", "}", "[1]", ",", ":", "=", "(", ")", "```"),
)
_NUMBERS = (0, -7, 12345678901234567890, 0.5, -2.0, 1e-07, 3e22)
_SCALARS = ("string", "integer", "number", "boolean", "null", "enum", "short", "code", "share")


class RandomTools:
    """Draws tools and their arguments. No string has a character of `avoided`."""

    def __init__(self, seed, avoided=""):
        self.rng = random.Random(seed)
        self.fragments = [each for each in _FRAGMENTS if not set(each) & set(avoided)]
        self.defined = {}

    def call(self, name):
        """Returns a tool and arguments for it."""
        self.defined = {}
        schema, arguments = self.object(2)
        schema |= {"$defs": self.defined} if self.defined else {}
        return {"name": name, "description": "A tool", "parameters": schema}, arguments

    def object(self, depth):
        rng = self.rng
        members = {key: self.any(depth) for key in rng.sample(_KEYS, rng.randint(1, 4))}
        given = rng.sample(list(members), rng.randint(0, len(members)))  # so in another order than the schema's
        properties = {key: schema | {"description": "A value"} for key, (schema, _) in members.items()}
        schema = {"type": "object", "properties": properties, "required": given[: rng.randint(0, len(given))]}
        value = {key: members[key][1] for key in given}
        if rng.random() < 0.2:
            schema["additionalProperties"], value["unlisted"] = self.any(0)
        return schema, value

    def any(self, depth):
        rng = self.rng
        kind = rng.choice(_SCALARS + ("object", "array", "tuple", "union", "reference", "untyped") * 2 * bool(depth))
        if kind in _SCALARS:
            return self.scalar(kind)
        if kind == "object":
            return self.object(depth - 1)
        schema, value = self.any(depth - 1)
        if kind == "array":
            return {"type": "array", "items": schema, "maxItems": 3}, [value] * rng.randint(0, 3)
        if kind == "tuple":
            return {"type": "array", "prefixItems": [schema, {"type": "integer"}]}, [value, 2]
        if kind == "reference":
            self.defined[name := f"d{len(self.defined)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        other, _ = self.any(0)
        return ({} if kind == "untyped" else {"anyOf": rng.sample([schema, other], 2)}), value

    def scalar(self, kind):
        rng = self.rng
        # Where strings have no quotes, one that spells another value of its union can't be told from that value.
        text = "".join(rng.choices(self.fragments, k=rng.randint(0, 5)))
        text = f"{text}~" if _spells_a_value(text) else text
        return {
            "string": ({"type": "string"}, text),
            "integer": ({"type": "integer"}, rng.choice(_NUMBERS[:3])),
            "number": ({"type": "number"}, rng.choice(_NUMBERS)),
            "boolean": ({"type": "boolean"}, rng.random() < 0.5),
            "null": ({"type": ["string", "null"]}, None),
            "enum": ({"type": "string", "enum": ["north", text + "x"]}, text + "x"),
            "short": ({"type": "string", "maxLength": len(text)}, text),
            "code": ({"type": "string", "pattern": "^[a-z]{2}-[0-9]+$"}, "nu-12"),
            "share": ({"type": "number", "minimum": 0, "maximum": 1}, rng.choice((0, 0.25, 1, 1e-07))),
        }[kind]


def _spells_a_value(text):
    try:
        json.loads(text.replace("None", "null").replace("'", '"'), strict=False)
    except ValueError:
        return False
    return True
