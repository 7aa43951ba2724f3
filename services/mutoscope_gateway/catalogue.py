"""The models that the region's workers serve, and what each takes."""

from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from mutoscope.errors import JobError
from mutoscope.protocol.internal import ModelInfo
from mutoscope.protocol.params import bad_params
from mutoscope.traffic.matchmaker import NO_WORKER_RETRY_S, WORKER_SILENCE_S


class Catalogue:
    """A model is never forgotten: while its workers restart, a job is early and not invalid."""

    def __init__(self, default: str) -> None:
        self._default = default
        self._schemas: dict[str, dict[str, Any]] = {}
        self._heard_s: dict[str, float] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._schemas)

    def add(self, info: ModelInfo, now_s: float) -> None:
        self._schemas[info.name] = info.params_schema
        self._heard_s[info.name] = now_s

    def choose(self, name: str | None, params: dict[str, Any]) -> str:
        """The model for a request. Raises JobError if it is unknown, or its parameters are."""
        if not self._schemas:
            raise JobError(
                "overloaded",
                "No worker is ready in this region. Wait for one to warm up, or start one with "
                "`mutoscope run worker`.",
                NO_WORKER_RETRY_S,
            )
        name = name or self._usual()
        if name not in self._schemas:
            served = ", ".join(self.names)
            raise JobError("invalid", f"No worker serves the model {name!r}. They serve: {served}.")
        schema = self._schemas[name]
        if params and (fault := best_match(Draft202012Validator(schema).iter_errors(params))):
            raise bad_params(": ".join([*map(str, fault.absolute_path), fault.message]), schema)
        return name

    def _usual(self) -> str:
        """The default if a worker has ever served it, and else the first that one serves now."""
        latest_s = max(self._heard_s.values())
        served = [name for name in self.names if latest_s - self._heard_s[name] < WORKER_SILENCE_S]
        return self._default if self._default in self._schemas else served[0]
