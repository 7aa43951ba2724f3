"""A model's parameters, as a JSON Schema and as its own type. One may be a picture."""

from functools import partial
from typing import Any

import msgspec
from PIL import Image

from mutoscope.errors import JobError
from mutoscope.media.picture import read_picture
from mutoscope.models.interface import Model, Params
from mutoscope.protocol.geometry import Sides
from mutoscope.protocol.params import PICTURE, bad_params
from mutoscope.protocol.public import picture_from_text


def params_schema(model: Model) -> dict[str, Any]:
    def describe(kind: type) -> dict[str, Any]:
        if kind is not Image.Image:
            raise NotImplementedError
        return dict(PICTURE)

    schema = msgspec.json.schema(model.params, schema_hook=describe)
    declared = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    for name, value in model.setup.defaults.items():
        declared["properties"].get(name, {})["default"] = value
    declared["required"] = [
        name for name in declared["required"] if name not in model.setup.defaults
    ]
    return schema


def read_params(model: Model, params: dict[str, Any], sides: Sides, quick: bool = False) -> Params:
    """A picture is upright sRGB, and reduced as the job's own is for a video of these `sides`."""
    try:
        given = model.setup.defaults | (quick_params(model) if quick else {}) | params
        return msgspec.convert(given, model.params, dec_hook=partial(_picture, sides))
    except msgspec.ValidationError as error:
        raise bad_params(str(error), params_schema(model)) from error


def quick_params(model: Model) -> dict[str, Any]:
    """The rest of its quick tier is about the video's shape."""
    names = model.params.__struct_encode_fields__
    return {name: value for name, value in model.setup.quick.items() if name in names}


def check_defaults(model: Model, spec: str) -> None:
    """Before the model loads, which may take minutes."""
    names = model.params.__struct_encode_fields__
    for name in model.setup.defaults:
        if name not in names:
            takes = ", ".join(names) or "none"
            raise JobError("invalid", f"The model {spec} has no parameter {name}. It has: {takes}.")
    check_values(model, model.setup.defaults, "The default", spec)


def check_values(model: Model, values: dict[str, Any], role: str, spec: str) -> None:
    kinds = {field.encode_name: field.type for field in msgspec.structs.fields(model.params)}
    for name, value in values.items():
        try:
            msgspec.convert(value, kinds[name], dec_hook=partial(_picture, (2, 2)))
        except msgspec.ValidationError as error:
            raise JobError("invalid", f"{role} `{name}` of {spec}: {error}.") from error


def _picture(sides: Sides, _: type, value: object) -> Image.Image:
    try:
        data = picture_from_text(msgspec.convert(value, str), "params")
        return read_picture(data, lambda *_: sides)
    except JobError as error:
        raise ValueError(error.message.rstrip(".")) from error
