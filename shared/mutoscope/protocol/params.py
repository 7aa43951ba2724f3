"""The one message for `params` that a model does not take, whoever finds the fault."""

from typing import Any

from mutoscope.errors import JobError


def bad_params(cause: str, schema: dict[str, Any]) -> JobError:
    """`schema` is msgspec's JSON Schema of the model's parameters."""
    fields = schema["$defs"][schema["$ref"].rpartition("/")[2]]["properties"]
    known = ", ".join(fields) or "none"
    return JobError("invalid", f"`params` is not valid: {cause[:300]}. The model takes: {known}.")
