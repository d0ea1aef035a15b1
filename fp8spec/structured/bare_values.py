"""The type of a value that a model wrote with no quotes. Only the tool's schema tells the text 12 from the number."""

import json
from collections.abc import Mapping
from typing import Any

_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_AS_PYTHON_PRINTS = {"True": "true", "False": "false", "None": "null"}  # and so Jinja, in some templates


def typed(text: str, key: str, parameters: Mapping[str, Any]) -> Any:
    """The JSON value that the text spells, unless the schema wants a string in its place. Else the text itself."""
    try:
        value = json.loads(_AS_PYTHON_PRINTS.get(text.strip(), text))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return text
    wanted = _types(key, parameters)
    if isinstance(value, str) or ("string" in wanted and not wanted & _TYPES[type(value)]):
        return text
    return value


def _types(key: str, root: Mapping[str, Any]) -> set[str]:
    declared = []
    for owner in _branches([root], root):
        properties = owner.get("properties")
        if isinstance(properties, Mapping) and key in properties:
            declared.append(properties[key])
    found: set[str] = set()
    for schema in _branches(declared or [root.get("additionalProperties")], root):
        found.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        for value in [schema["const"]] if "const" in schema else _listed(schema.get("enum", [])):
            found |= _TYPES.get(type(value), set())
    return found


def _branches(schemas: list[Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schemas, and all that they combine or refer to. Nothing has checked that they are valid."""
    seen: dict[int, Mapping[str, Any]] = {}
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen[id(schema)] = schema
            schemas += [inner for name in ("anyOf", "oneOf", "allOf") for inner in _listed(schema.get(name))]
            schemas.append(_target(schema.get("$ref"), root))
    return list(seen.values())


def _target(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
