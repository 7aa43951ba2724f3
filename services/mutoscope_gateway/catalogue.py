"""The models that the region's workers serve, and what each takes."""

from collections.abc import Collection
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

    def choose(self, name: str | None, params: dict[str, Any], routed: Collection[str]) -> str:
        """The model for a request. Raises JobError if it is unknown, or its parameters are.

        `routed` are the routing table's models. If only other regions serve one, its worker
        checks the parameters.
        """
        known = sorted({*self._schemas, *routed})
        if not known:
            raise JobError(
                "overloaded",
                "No worker is ready in this region. Wait for one to warm up, or start one with "
                "`mutoscope run worker`.",
                NO_WORKER_RETRY_S,
            )
        name = name or self.default(routed) or ""
        if name not in known:
            served = ", ".join(known)
            raise JobError("invalid", f"No worker serves the model {name!r}. They serve: {served}.")
        schema = self._schemas.get(name, {})
        if params and (fault := best_match(Draft202012Validator(schema).iter_errors(params))):
            raise bad_params(": ".join([*map(str, fault.absolute_path), fault.message]), schema)
        return name

    def default(self, routed: Collection[str]) -> str | None:
        """The model for requests that name none. None until a worker has been heard of."""
        if self._default in self._schemas or self._default in routed:
            return self._default
        latest_s = max(self._heard_s.values(), default=0)
        served = [name for name in self.names if latest_s - self._heard_s[name] < WORKER_SILENCE_S]
        return min(served or [*self._schemas, *routed], default=None)
