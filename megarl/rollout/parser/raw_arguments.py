"""Gives a type to an argument that was written without quotes, as GLM and Qwen3.5 write them.

Only the tool's schema can tell whether `3.10` or `null` is a string there. SGLang's parsers convert such a
value first and consult the schema afterwards, which turns those strings into "3.1" and None.
"""

import json
from typing import Any

from megarl.utils.literals import parse_literal

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def typed_value(text: str, schema: Any, parameters: dict[str, Any]) -> Any:
    """Returns the text verbatim if the schema allows a string, unless it spells another type that is allowed.

    Text that spells no value stays a string whatever the schema says, for the tool to reject.
    `schema` is the argument's, and `parameters` is the tool's whole schema.
    """
    allowed = _allowed_types(schema, parameters)
    if allowed == {"string"}:
        return text
    try:
        value = parse_literal(text)
        as_json = json.dumps(value, allow_nan=False)  # JSON has no value for `inf`, or for a Python set
    except (ValueError, TypeError):
        return text
    if as_json.count("#") < text.count("#"):  # Python has taken some of it for a comment
        return text
    types = _JSON_TYPES.get(type(value), {"string"})
    if "string" in types or ("string" in allowed and not types & allowed):
        return text
    return value


def _allowed_types(schema: Any, parameters: dict[str, Any], seen: tuple[str, ...] = ()) -> set[str]:
    """Returns the names of the JSON types that a schema mentions. The set is empty if it leaves them open."""
    if not isinstance(schema, dict):
        return set()
    if declared := schema.get("type"):
        names = declared if isinstance(declared, list) else [declared]
        types = {"string" if name == "str" else name for name in names}  # as many data sets spell it
        return types | {"null"} if schema.get("nullable") else types
    if (reference := schema.get("$ref")) and reference not in seen:
        target = parameters
        for key in reference.split("/")[1:]:
            target = target.get(key, {})
        return _allowed_types(target, parameters, (*seen, reference))
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    branches = [branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key, [])]
    return set().union(
        *(_JSON_TYPES[type(value)] for value in values),
        *(_allowed_types(branch, parameters, seen) for branch in branches),
    )
