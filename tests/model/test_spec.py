import pytest

from app.core.errors import InvalidSpecError
from app.core.spec import Spec, parse_spec


def problems_of(spec):
    with pytest.raises(InvalidSpecError) as refusal:
        parse_spec(spec)
    return {problem.field: problem for problem in refusal.value.problems}


@pytest.mark.parametrize(
    ("spec", "field", "hint"),
    [
        ({"calibraton": {}}, "calibraton", "Did you mean `calibration`?"),
        ({"method": {"groupsize": 64}}, "method.groupsize", "Did you mean `method.group_size`?"),
        ({"bits": 4}, "bits", "Did you mean `method.bits`?"),
        ({"method": {"type": "nvfp4", "bits": 4}}, "method.bits", "another `method.type`"),
        ({"method": {"desc_act": True}}, "method.desc_act", "vLLM does not load"),
        ({"modules": {"zzz": 1}}, "modules.zzz", "ignore, preset, text_only"),
        ({"method": {"bits": 3}}, "method.bits", "4 or 8"),
        ({"method": {"type": "gtpq"}}, "method", "Did you mean `gptq`"),
    ],
)
def test_a_bad_field_is_named_with_its_fix(spec, field, hint):
    assert hint in problems_of({"model": "a/b", **spec})[field].hint


def test_every_bad_field_is_reported():
    assert problems_of({"modle": "a/b", "priority": "high"}).keys() == {"model", "modle", "priority"}


@pytest.mark.parametrize(
    ("pasted", "revision"),
    [
        ("https://huggingface.co/Qwen/Qwen3.6-27B", None),
        (" hf.co/Qwen/Qwen3.6-27B/?library=vllm\n", None),
        ("https://huggingface.co/Qwen/Qwen3.6-27B/tree/v1.0", "v1.0"),
        ("https://huggingface.co/Qwen/Qwen3.6-27B/blob/refs%2Fpr%2F3/config.json", "refs/pr/3"),
    ],
)
def test_a_pasted_hub_url_is_a_model(pasted, revision):
    spec = parse_spec({"model": pasted})
    assert (spec.model, spec.revision) == ("Qwen/Qwen3.6-27B", revision)


def test_a_stored_spec_reads_back_the_same():
    spec = parse_spec({"model": "a/b", "method": "NVFP4", "verify": None})
    assert Spec.model_validate_json(spec.model_dump_json()) == spec
