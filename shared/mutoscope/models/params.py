"""A model's parameters, as a JSON Schema and as its own type. One may be a picture."""

from typing import Any

import msgspec
from PIL import Image

from mutoscope.errors import JobError
from mutoscope.media.picture import read_picture
from mutoscope.models.interface import Model, Params
from mutoscope.protocol.limits import MAX_SIZE
from mutoscope.protocol.params import PICTURE, bad_params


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


def read_params(model: Model, params: dict[str, Any], size: int = MAX_SIZE) -> Params:
    """A picture is upright sRGB, and reduced as the job's own is for a video of this `size`."""

    def decode(_: type, value: object) -> Image.Image:
        try:
            return read_picture(msgspec.convert(value, bytes), size)[0]
        except JobError as error:
            raise ValueError(error.message.rstrip(".")) from error

    try:
        return msgspec.convert(model.setup.defaults | params, model.params, dec_hook=decode)
    except msgspec.ValidationError as error:
        raise bad_params(str(error), params_schema(model)) from error
