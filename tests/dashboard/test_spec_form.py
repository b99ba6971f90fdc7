"""The form says exactly what the spec does."""

import json
import shlex
from pathlib import Path

import pytest

from app.core.errors import InvalidSpecError
from app.core.spec import parse_spec
from app.core.spec.files import decode_spec
from app.dashboard.access import Fields
from app.dashboard.formats import as_yaml, spec_fields
from app.dashboard.presets import load_presets
from app.dashboard.spec_form import curl_command, form_of, problems_by_control, spec_of
from tests.support.dashboard import signed_in
from tests.support.schemes import RECIPES

UNUSUAL = [
    {"verify": None, "benchmark": None, "evaluate": {}},
    {"revision": "0123", "serve": {"vllm_version": "0.30", "tool_call_parser": None, "gpu_memory_gib": 11.5}},
    {"method": {"type": "nvfp4", "calibrate_all_experts": False}, "modules": {"ignore": ["re:a{1,2}", "b c"]}},
    {"method": {"bits": 8, "group_size": 32, "qep": False}, "verify": {"max_kl_divergence": 1e-7}},
    *RECIPES.values(),
    {"method": {"type": "int8", "smoothing": 0.85, "algorithm": "rtn"}, "serve": {"gpu": "8.9"}},
    {"rules": [{"match": ["a", "re:b|c"], "method": {"type": "gptq", "bits": 8}}, {"match": "d", "method": "gptq"}]},
    {"rules": [{"match": ["with space", "->"], "method": "fp8"}]},
    {"metadata": {"a": None, "b": {}, "quote": "it's\nEOF\n$(id)", "on": "1e3"}, "publish": {"repo": "a/b"}},
]
SPECS = [preset.spec for preset in load_presets().values()] + [parse_spec({"model": "a/b"} | odd) for odd in UNUSUAL]


def filled(changes, without=()):
    """The empty form, as a user would change it."""
    kept = [pair for pair in form_of(None).multi_items() if pair[0] not in (*changes, *without)]
    return Fields([*kept, *changes.items()])


def test_every_example_is_a_preset():
    assert set(load_presets()) == {path.stem for path in (Path(__file__).parents[2] / "examples").glob("*.yaml")}


@pytest.mark.parametrize("spec", SPECS)
def test_a_spec_survives_the_form_the_yaml_and_curl(spec):
    assert spec_of(form_of(spec)) == spec
    assert decode_spec(as_yaml(spec_fields(spec)).encode()) == spec
    assert parse_spec(json.loads(shlex.split(curl_command(spec, "http://kiln"))[-1])) == spec


def test_the_empty_form_has_the_specs_defaults():
    assert spec_of(filled({"model": " a/b "})) == parse_spec({"model": "a/b"})


def test_a_whole_spec_can_be_pasted():
    fields = {"model": "a/b", "method": {"type": "nvfp4"}, "calibration": {"samples": 8}, "benchmark": None}
    assert spec_of(filled({"more": as_yaml(fields)})) == parse_spec(fields)


def test_hidden_controls_say_nothing():
    form = filled({"model": "a/b", "method.type": "nvfp4", "method.bits": "8", "verify.samples": "x"}, ["verify"])
    assert spec_of(form) == parse_spec({"model": "a/b", "method": "nvfp4", "verify": None})


@pytest.mark.parametrize(
    ("changes", "control", "code"),
    [
        ({"calibration.samples": "many"}, "calibration.samples", "invalid_value"),
        ({"benchmark.concurrency": "1, 0"}, "benchmark.concurrency", "invalid_value"),
        ({"rules": "self_attn fp8"}, "rules", "missing_field"),
        ({"rules": "self_attn -> fp9"}, "rules", "invalid_value"),
        ({"more": "priorty: 1"}, "more", "unknown_field"),
        ({"more": "a: [1"}, "more", "invalid_syntax"),
        ({"more": "- 1"}, "more", "invalid_spec"),
        ({"more": "model: c/d"}, "model", "conflicting_settings"),
        ({"more": "evaluate: {seed: 1}"}, "evaluate", "conflicting_settings"),
    ],
)
def test_a_problem_stands_beside_its_control(changes, control, code):
    with pytest.raises(InvalidSpecError) as refusal:
        spec_of(filled({"model": "a/b", **changes}))
    placed = problems_by_control(refusal.value.problems)
    assert {name: [problem.code for problem in problems] for name, problems in placed.items()} == {control: [code]}


def test_a_form_sent_twice_makes_one_job_unless_it_was_edited(kiln):
    client = signed_in(kiln)
    form = dict(filled({"model": str(kiln.model), "csrf": client.csrf, "nonce": "n"}))
    first, again, edited = (client.post("/dashboard/new", data=form | more) for more in ({}, {}, {"method.bits": "8"}))
    assert first.url == again.url != edited.url
    assert len(kiln.client.get("/v1/jobs").json()["data"]) == 2


def test_a_refused_form_keeps_what_was_typed_and_queues_nothing(kiln):
    client = signed_in(kiln)
    form = filled({"model": str(kiln.model), "csrf": client.csrf, "modules.ignore": "no_such_module"})
    reply = client.post("/dashboard/new", data=dict(form))
    assert reply.status_code == 422
    assert ">no_such_module</textarea>" in reply.text
    assert kiln.client.get("/v1/jobs").json()["data"] == []
