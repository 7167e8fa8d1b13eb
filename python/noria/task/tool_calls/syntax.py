"""The notations of a call.

Each `read_` function starts at a place in a text, and gives the calls there and the place where they end. It throws
ValueError if the text is not in its notation.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

# A `name`, its `arguments`, and the `id` if the model wrote one.
Call = dict[str, Any]
# For each tool's name, the JSON schemas of its parameters.
Schemas = Mapping[str, Mapping[str, Any]]
Found = tuple[list[Call], int]

_SPACE = re.compile(r"\s*")
_NEXT_OBJECT = re.compile(r"\s*[;,]?\s*(?=\{)")
_NAMED = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\s*(\w+)\s*)?(?:\[ARGS\])?")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def make_call(name: Any, arguments: Any, call_id: Any = None) -> Call:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict | None):
        raise ValueError("not a call")
    try:
        # Python reads NaN, sets and half a surrogate pair, which no client could.
        json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    except TypeError:
        raise ValueError("not JSON") from None
    return {"name": name, "arguments": arguments or {}} | ({"id": call_id} if isinstance(call_id, str) else {})


def expect(pattern: re.Pattern[str], text: str, place: int) -> re.Match[str]:
    if not (match := pattern.match(text, place)):
        raise ValueError(f"expected {pattern.pattern}")
    return match


def read_json(text: str, place: int, schemas: Schemas) -> Found:
    """`{"name": …, "arguments": …}`, a list of those, or several in a row."""
    value, place = _json_at(text, place)
    calls = [_json_call(each) for each in (value if isinstance(value, list) and value else [value])]
    while more := _NEXT_OBJECT.match(text, place):
        try:
            value, end = _json_at(text, more.end())
            calls.append(_json_call(value))
        except ValueError:
            break
        place = end
    return calls, place


def read_unmarked_json(text: str, place: int, schemas: Schemas) -> Found:
    """With nothing to mark it as a call, an object that merely has a name may be the answer itself."""
    calls, end = read_json(text, place, schemas)
    if not all(call["arguments"] or call["name"] in schemas for call in calls):
        raise ValueError("not a call")
    return calls, end


def read_named(text: str, place: int, schemas: Schemas) -> Found:
    """`name[ARGS]{…}`, with `[CALL_ID]id` before the arguments in some releases."""
    head = expect(_NAMED, text, place)
    arguments, end = _json_at(text, head.end())
    return [make_call(head[1], arguments, head[2])], end


def read_function(text: str, place: int, schemas: Schemas) -> Found:
    """`<function=name>…</function>` around a JSON object, or around `<parameter=key>value</parameter>` elements."""
    head = expect(_FUNCTION, text, place)
    name, place = head[1], head.end()
    arguments: Any = {}
    if text.startswith("{", place):
        arguments, place = _json_at(text, place)
    else:
        while parameter := _PARAMETER.match(text, place):
            arguments[parameter[1]] = _typed(parameter[2], schemas.get(name, {}).get(parameter[1]))
            place = parameter.end()
    return [make_call(name, arguments)], expect(_FUNCTION_END, text, place).end()


def read_python(text: str, place: int, schemas: Schemas) -> Found:
    """`[name(key=value), …]` or `name.call(key=value)`, up to the end. Any code looks so, so the tool must exist."""
    try:
        tree = ast.parse(text[place:].strip(), mode="eval").body
        calls = [_python_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
    except (SyntaxError, TypeError, MemoryError):
        raise ValueError("not Python") from None
    if not calls or not all(call["name"] in schemas for call in calls):
        raise ValueError("not a call")
    return calls, len(text)


def read_code(text: str, place: int, schemas: Schemas) -> Found:
    """A program, up to the end, for Llama's built-in interpreter."""
    if "code_interpreter" not in schemas or not text[place:].strip():
        raise ValueError("not a call")
    return [make_call("code_interpreter", {next(iter(schemas["code_interpreter"]), "code"): text[place:]})], len(text)


def _json_at(text: str, place: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, expect(_SPACE, text, place).end())


def _json_call(value: Any) -> Call:
    if not isinstance(value, dict):
        raise ValueError("not a call")
    function = value["function"] if isinstance(value.get("function"), dict) else value
    # Arguments that stand beside the name would be lost.
    if not function.keys() & {"arguments", "parameters"} and function.keys() - {"name", "type", "id"}:
        raise ValueError("not a call")
    return make_call(function.get("name"), function.get("arguments", function.get("parameters")), value.get("id"))


def _python_call(node: ast.expr) -> Call:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("not a call")
    arguments = {keyword.arg: ast.literal_eval(_JsonNames().visit(keyword.value)) for keyword in node.keywords}
    return make_call(ast.unparse(node.func).removesuffix(".call"), arguments)


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id))


def _typed(text: str, schema: Any) -> Any:
    """Only the schema tells the string 7 from the number. What does not fit stays text, for the tool to refuse."""
    types = _types_of(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
            json.dumps(value, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
        if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
            return int(value)
        kind = _JSON_TYPES.get(type(value))
        if kind and (types <= {"null"} or kind in types or (kind == "integer" and "number" in types)):
            return value
    return text


def _types_of(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    types |= {_JSON_TYPES.get(type(value), "string") for value in _listed(schema.get("enum"))}
    for choice in _listed(schema.get("anyOf")) + _listed(schema.get("oneOf")):
        types |= _types_of(choice)
    return types | ({"null"} if schema.get("nullable") else set())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
