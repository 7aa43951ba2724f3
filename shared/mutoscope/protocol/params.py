"""What gateways, workers and `status` read from the JSON Schema of a model's parameters."""

from typing import Any

from mutoscope.errors import JobError

PICTURE = {"type": "string", "contentEncoding": "base64", "format": "picture"}
REF = "ref:"  # before an object's name, in place of a picture that is too big for a message


def fields_of(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each parameter's own schema, with the null of an optional one left out."""
    if not schema:
        return {}
    declared = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    fields = {}
    for name, field in declared["properties"].items():
        kinds = [kind for kind in field.get("anyOf", []) if kind.get("type") != "null"]
        fields[name] = field | {"required": name in declared["required"]}
        if len(kinds) == 1:
            fields[name] = kinds[0] | {k: v for k, v in fields[name].items() if k != "anyOf"}
    return fields


def bad_params(cause: str, schema: dict[str, Any]) -> JobError:
    known = ", ".join(fields_of(schema)) or "none"
    cause = cause if len(cause) <= 300 else f"{cause[:150]}...{cause[-150:]}"
    return JobError("invalid", f"`params` is not valid: {cause}. The model takes: {known}.")
