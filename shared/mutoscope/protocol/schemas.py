"""Writes JSON Schema, AsyncAPI and OpenAPI from the types: `python -m ...schemas FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from mutoscope.protocol import events, public, subjects
from mutoscope.protocol.openapi import openapi
from mutoscope.protocol.status import ServiceStatus

JSON, MSGPACK = "application/json", "application/msgpack"
PUBLIC = (
    public.AnimateRequest,
    public.AnimateResult,
    public.AnimateFailure,
    public.Progress,
    public.CancelRequest,
    public.CancelReply,
    ServiceStatus,
    events.EventBatch,
    events.Accepted,
    events.Refused,
    events.LabelRequest,
    events.Labelled,
)
PARAMETERS = {
    "region": "The name of a region.",
    "process": "The id of one process.",
    "service": "store, connector, or store-I-of-N for a shard.",
    "table": "The name of a table.",
    "everywhere": "Always `all`.",
}
INTRODUCTION = (
    "A client uses the channels that carry JSON, with the user and password in its NATS URL, and "
    f"is answered only under `{subjects.CLIENT_INBOX}`. A file that does not fit in the server's "
    "`max_payload` goes by name, as `image_ref` or `video_ref`, through the JetStream object store "
    f"`{subjects.files_bucket('{region}')}`. A client may open that store, and may not ask about "
    f"the JetStream account. After a refusal with the header {public.BACK_OFF_HEADER}, wait for "
    "`retry_after_s`, with jitter."
)


def documents() -> dict[str, str]:
    """The text of each file in `schemas/`, by its name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    files = {f"{kind.__name__}.json": dialect | msgspec.json.schema(kind) for kind in PUBLIC}
    files["asyncapi.json"] = _asyncapi()
    files["openapi.json"] = openapi()
    return {name: json.dumps(document, indent=2) + "\n" for name, document in files.items()}


def _asyncapi() -> dict[str, Any]:
    channels: dict[str, Any] = {}
    operations: dict[str, Any] = {}
    schemas: dict[str, Any] = {}

    def channel(name: str, address: str | None, content: str, kinds: list[Any]) -> dict[str, str]:
        payloads, components = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        schemas.update(components)
        channels[name] = {
            "address": address,
            "parameters": {
                key: {"description": text}
                for key, text in PARAMETERS.items()
                if f"{{{key}}}" in (address or "")
            },
            "messages": {
                getattr(kind, "__name__", "answer"): {"contentType": content, "payload": payload}
                for kind, payload in zip(kinds, payloads, strict=True)
            },
        }
        return {"$ref": f"#/channels/{name}"}

    def operation(
        name: str, address: str, summary: str, content: str, sent: Any, *answers: Any
    ) -> None:
        target = channel(name, address, content, [sent])
        operations[name] = {"action": "receive", "summary": summary, "channel": target}
        if answers:
            operations[name]["reply"] = {
                "channel": channel(f"{name}Reply", None, content, list(answers))
            }

    operation(
        "animate", subjects.animate("{region}"), "Runs one job, and answers once.", JSON,
        public.AnimateRequest, public.AnimateResult, public.AnimateFailure,
    )  # fmt: skip
    operation(
        "cancel", subjects.cancel("{region}"), "Cancels a job.", JSON,
        public.CancelRequest, public.CancelReply,
    )  # fmt: skip
    operation(
        "events", subjects.events("{table}"), "Adds events, and answers once they are durable.",
        JSON, events.EventBatch, events.Accepted, events.Refused,
    )  # fmt: skip
    operation(
        "label", subjects.label("{region}"), "Labels a finished job's training row.", JSON,
        events.LabelRequest, events.Labelled, events.Refused,
    )  # fmt: skip
    operation("status", subjects.STATUS, "Every process answers.", JSON, Any, ServiceStatus)
    operations["progress"] = {
        "action": "send",
        "summary": f"Goes to the inbox that the request's {public.PROGRESS_HEADER} header names. "
        f"With {public.HEARTBEAT_HEADER}, it goes once a second and not on every change.",
        "channel": channel("progress", None, JSON, [public.Progress]),
    }
    for each in subjects.CHANNELS:
        answers = [] if each.answer is None else [each.answer]
        address = each.subject(f"{{{each.to}}}")
        operation(each.name, address, each.purpose, MSGPACK, each.sent, *answers)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Mutoscope", "version": "1", "description": INTRODUCTION},
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas},
    }


if __name__ == "__main__":
    for file_name, text in documents().items():
        Path(sys.argv[1], file_name).write_text(text)
