"""The models that workers serve, and what each takes."""

from collections.abc import Collection
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from mutoscope.errors import JobError
from mutoscope.protocol.internal import ModelInfo
from mutoscope.protocol.params import PICTURE, bad_params, fields_of
from mutoscope.protocol.public import check_params_bytes
from mutoscope.traffic.matchmaker import NO_WORKER_RETRY_S

USUAL_DEFAULT = "builtin"


class Catalogue:
    """A model is never forgotten: while its workers restart, a job is early and not invalid."""

    def __init__(self, default: str | None) -> None:
        self.models: dict[str, ModelInfo] = {}  # also those that only other regions serve
        self._default = default
        self._local: set[str] = set()
        self._named: set[str] = set()  # also those that have yet to be warm
        self._validators: dict[str, Draft202012Validator] = {}

    @property
    def names(self) -> list[str]:
        """Those of this region."""
        return sorted(self._local)

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {name: info.params_schema for name, info in self.models.items()}

    def add(self, info: ModelInfo) -> None:
        self._named.add(info.name)
        if not info.loading:
            self.models[info.name] = info
            self._local.add(info.name)

    def info(self, model: str) -> ModelInfo:
        return self.models.get(model) or ModelInfo(model, {})

    def choose(self, name: str | None, params: dict[str, Any], routed: Collection[str]) -> str:
        """The model for a request. Raises JobError if it is unknown, or its parameters are.

        `routed` are the routing table's models.
        """
        served, name = sorted({*self._local, *routed}), name or self.default(routed)
        if not served or (name and name not in served and name in {*self._named, self._default}):
            raise JobError(
                "overloaded",
                f"No worker is ready {f'for the model {name!r}' if served else 'in this region'}. "
                "Wait for one to warm up, or start one with `mutoscope run worker`.",
                NO_WORKER_RETRY_S,
            )
        if name is None:
            raise JobError(
                "invalid",
                f"Name a `model`, of: {', '.join(sorted(self._named))}. The gateway "
                "has no default, as it was started without --model.",
            )
        if name not in served:
            listed = ", ".join(served)
            raise JobError("invalid", f"No worker serves the model {name!r}. They serve: {listed}.")
        if not (schema := self.info(name).params_schema):
            return name
        if params or any(field["required"] for field in fields_of(schema).values()):
            pictures = self.pictures(name)
            check_params_bytes({key: value for key, value in params.items() if key not in pictures})
            if fault := best_match(self._validator(name).iter_errors(params)):
                raise bad_params(": ".join([*map(str, fault.absolute_path), fault.message]), schema)
        return name

    def pictures(self, model: str) -> list[str]:
        fields = fields_of(self.info(model).params_schema)
        return [name for name, field in fields.items() if field.items() >= PICTURE.items()]

    def default(self, routed: Collection[str]) -> str | None:
        """The model for requests that name none. It does not depend on which is warm.

        If the gateway was told of none, it is the fleet's only model, or the built-in one.
        """
        if self._default:
            return self._default
        self._named.update(routed)
        if len(self._named) == 1:
            return min(self._named)
        return USUAL_DEFAULT if USUAL_DEFAULT in self._named else None

    def _validator(self, model: str) -> Draft202012Validator:
        """A rollout may change a model's schema."""
        validator, schema = self._validators.get(model), self.models[model].params_schema
        if validator is None or validator.schema != schema:
            validator = self._validators[model] = Draft202012Validator(schema)
        return validator
