"""The models that workers serve, and what each takes."""

from collections.abc import Collection
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from mutoscope.errors import JobError
from mutoscope.protocol.internal import ModelInfo
from mutoscope.protocol.params import PICTURE, bad_params, fields_of
from mutoscope.protocol.public import check_params_bytes
from mutoscope.traffic.matchmaker import NO_WORKER_RETRY_S, WORKER_SILENCE_S


class Catalogue:
    """A model is never forgotten: while its workers restart, a job is early and not invalid."""

    def __init__(self, default: str) -> None:
        self.schemas: dict[str, dict[str, Any]] = {}  # also of those that only other regions serve
        self._default = default
        self._heard_s: dict[str, float] = {}
        self._validators: dict[str, Draft202012Validator] = {}

    @property
    def names(self) -> list[str]:
        """Those of this region."""
        return sorted(self._heard_s)

    def add(self, info: ModelInfo, now_s: float) -> None:
        self.schemas[info.name] = info.params_schema
        self._heard_s[info.name] = now_s

    def choose(self, name: str | None, params: dict[str, Any], routed: Collection[str]) -> str:
        """The model for a request. Raises JobError if it is unknown, or its parameters are.

        `routed` are the routing table's models.
        """
        if not (known := sorted({*self._heard_s, *routed})):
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
        if not (schema := self.schemas.get(name)):
            return name
        if params or any(field["required"] for field in fields_of(schema).values()):
            pictures = self.pictures(name)
            check_params_bytes({key: value for key, value in params.items() if key not in pictures})
            if fault := best_match(self._validator(name).iter_errors(params)):
                raise bad_params(": ".join([*map(str, fault.absolute_path), fault.message]), schema)
        return name

    def pictures(self, model: str) -> list[str]:
        fields = fields_of(self.schemas.get(model, {}))
        return [name for name, field in fields.items() if field.items() >= PICTURE.items()]

    def default(self, routed: Collection[str]) -> str | None:
        """The model for requests that name none. None until a worker has been heard of."""
        if self._default in self._heard_s or self._default in routed:
            return self._default
        latest_s = max(self._heard_s.values(), default=0)
        served = [name for name in self.names if latest_s - self._heard_s[name] < WORKER_SILENCE_S]
        return min(served or [*self._heard_s, *routed], default=None)

    def _validator(self, model: str) -> Draft202012Validator:
        """A rollout may change a model's schema."""
        validator, schema = self._validators.get(model), self.schemas[model]
        if validator is None or validator.schema != schema:
            validator = self._validators[model] = Draft202012Validator(schema)
        return validator
