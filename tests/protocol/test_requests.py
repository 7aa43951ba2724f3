import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from mutoscope import JobError
from mutoscope.protocol.public import AnimateRequest, parse_request
from mutoscope.protocol.schemas import documents
from mutoscope.protocol.subjects import check_region

SCHEMA = Draft202012Validator(json.loads(documents()["AnimateRequest.json"]))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(AnimateRequest.__struct_fields__), values, max_size=2))
def test_a_request_either_fits_the_published_schema_or_is_refused_clearly(changes):
    fields = {"image": "AAAA", "prompt": "zoom", **changes}
    try:
        request = parse_request(json.dumps(fields).encode())
    except JobError as error:
        assert error.code in ("invalid", "too_large") and error.message
    else:
        SCHEMA.validate(fields)
        assert parse_request(msgspec.json.encode(request)) == request


@pytest.mark.parametrize(
    "fields", [{"prompt": "\udcff"}, {"params": {"a": object()}}, {"user": "\udcff"}]
)
def test_python_values_that_json_cannot_carry_are_invalid(fields):
    with pytest.raises(JobError) as caught:
        parse_request({"image": b"x", "prompt": "zoom", **fields})
    assert caught.value.code == "invalid"


@pytest.mark.parametrize("name", ["", "a.b", "*", ">", "a b", "a\n", "é", "x" * 65])
def test_a_region_is_one_plain_token(name):
    with pytest.raises(JobError, match="region"):
        check_region(name)


def test_every_reference_in_the_asyncapi_document_resolves():
    text = documents()["asyncapi.json"]
    references = [part.split('"')[0] for part in text.split('"$ref": "#/')[1:]]
    assert len(references) > 30
    for reference in references:
        target = json.loads(text)
        for key in reference.split("/"):
            target = target[key]


def test_the_asyncapi_document_names_what_a_client_needs_beside_its_subjects():
    text = documents()["asyncapi.json"]
    needed = ["mutoscope-files-{region}", "Mutoscope-Progress-To", "Mutoscope-Back-Off", "_INBOX."]
    assert [name for name in needed if name not in text] == []
