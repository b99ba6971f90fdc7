"""The OpenAPI document is sound, and the server keeps to it."""

import jsonschema_rs
import pytest

from tests.support.kiln import open_kiln


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    with open_kiln(tmp_path_factory.mktemp("openapi")) as kiln:
        return kiln.client_as(None).get("/openapi.json").json()


def operations(document):
    return [operation for methods in document["paths"].values() for operation in methods.values()]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def test_every_example_and_default_fits_its_schema(document):
    pairs = []
    for part in objects_in([document["paths"], document["components"]]):
        if "example" in part and "schema" in part:
            pairs.append((part["schema"], part["example"]))
        pairs += [(part, value) for value in part.get("examples", [])]
        pairs += [(part, part["default"])] if "default" in part else []
    assert len(pairs) > 200
    for schema, value in {repr(pair): pair for pair in pairs}.values():
        jsonschema_rs.validate({**schema, "components": document["components"]}, value)


def test_every_json_body_has_an_example_and_every_error_a_shape(document):
    schemas = document["components"]["schemas"]
    for operation in operations(document):
        for status, part in [("body", operation.get("requestBody", {})), *operation["responses"].items()]:
            content, place = part.get("content", {}), (operation["operationId"], status)
            if status[0] in "45":
                assert list(content) == ["application/problem+json"], place
            elif body := content.get("application/json"):
                assert "example" in body or schemas[body["schema"]["$ref"].rpartition("/")[2]]["examples"], place


def test_names_are_fit_for_a_generated_client(document):
    names = [operation["operationId"] for operation in operations(document)]
    assert len(names) == len(set(names))
    schemas = document["components"]["schemas"]
    # Pydantic spells out the module of two models that share a name, and marks one that reads and writes apart.
    assert [name for name in schemas if not name.isalnum()] == []
    assert {part["$ref"].rpartition("/")[2] for part in objects_in(document) if "$ref" in part} == set(schemas)
    fields = [field for schema in schemas.values() for field in schema.get("properties", {}).values()]
    assert not any(isinstance(field.get("default"), dict) for field in fields)
