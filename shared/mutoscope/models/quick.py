"""A model's quick tier: other defaults for its parameters, and limits on the video's shape."""

from itertools import permutations

import msgspec

from mutoscope.errors import JobError
from mutoscope.models.interface import Model
from mutoscope.models.params import check_values, quick_params, read_params
from mutoscope.protocol.geometry import Framing
from mutoscope.protocol.public import Frames, Seconds, Side

LIMITS = {"size": Side, "frames": Frames, "seconds": Seconds}


def quick_limits(model: Model) -> Framing:
    params = quick_params(model)
    return Framing(**{k: v for k, v in model.setup.quick.items() if k not in params})


def check_quick(model: Model, spec: str) -> None:
    """Before the model loads, which may take minutes."""
    setup, where = model.setup, f"In [quick] of {spec}"
    fields = msgspec.structs.fields(model.params)
    params = quick_params(model)
    for name in (name for name in setup.quick if name not in params):
        if name not in LIMITS:
            takes = ", ".join(dict.fromkeys([*(field.encode_name for field in fields), *LIMITS]))
            raise JobError("invalid", f"{where}, `{name}` is unknown. It may have: {takes}.")
        try:
            msgspec.convert(setup.quick[name], LIMITS[name])
        except msgspec.ValidationError as error:
            raise JobError("invalid", f"The [quick] `{name}` of {spec}: {error}.") from error
    check_values(model, params, "The [quick]", spec)

    limits = quick_limits(model)
    if limits.frames and limits.seconds:
        raise JobError("invalid", f"{where}, give `frames` or `seconds`, and not both.")
    has_smaller = any(one.fits_in(other) for one, other in permutations(set(setup.shapes), 2))
    if limits != Framing() and setup.shapes and not has_smaller:
        raise JobError(
            "invalid",
            f"{where}, the video cannot be made smaller, as none of the model's `shapes` fits "
            "within another. Add the smaller shape to them.",
        )
    if all(field.encode_name in setup.defaults | params for field in fields if field.required):
        try:  # for rules that span several parameters
            read_params(model, {}, (2, 2), quick=True)
        except JobError as error:
            raise JobError("invalid", f"{where}, {error.message}") from error
