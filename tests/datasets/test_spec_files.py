import json

import pytest

from app.core.errors import InvalidSpecError
from app.core.spec import parse_spec
from app.core.spec.files import MAX_SPEC_BYTES, decode_spec, read_spec_file

FIELDS = {"model": "org/model", "method": {"bits": 8}, "metadata": {"for": "café", "n": 1e-3}}
YAML = "model: org/model\nmethod:\n  bits: 8  # wider\nmetadata:\n  for: café\n  n: 1e-3\n"
JSON = json.dumps(FIELDS, indent=2, ensure_ascii=False)
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "tabs": lambda text: text.replace("\n  ", "\n\t").replace(": ", ":\t").encode(),
    "fenced": lambda text: f"```yaml\n{text}\n```\n".encode(),
    "quoted-number": lambda text: text.replace(" 8", ' "8"').encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", [YAML, JSON], ids=["yaml", "json"])
def test_every_way_of_saving_gives_the_same_spec(text, saved):
    assert decode_spec(SAVED[saved](text)) == parse_spec(FIELDS)


@pytest.mark.parametrize("ascii_only", [True, False])
def test_json_strings_arrive_unchanged(ascii_only):
    metadata = {"a": '🔥 \u2028\x85\x7f\t\\ // # "', "010": "yes", "<<": {"b": [1, 2.5, None, True, 1e300, 1e-200]}}
    raw = json.dumps({"model": "org/model", "metadata": metadata}, ensure_ascii=ascii_only, separators=(",", ":"))
    assert decode_spec(raw.encode()).metadata == metadata


@pytest.mark.parametrize("revision", ["0123456", "1234567", "12e4567", "2024-05-01", "1.10", "no"])
def test_names_that_look_like_numbers_stay_as_typed(revision):
    spec = decode_spec(f"model: a/b\nrevision: {revision}\nserve: {{vllm_version: 0.30}}".encode())
    assert (spec.revision, spec.serve.vllm_version) == (revision, "0.30")


def test_aliases_and_merges_work():
    spec = decode_spec(b"model: a/b\nverify: &v {samples: 8, max_length: 64}\ncalibration: {<<: *v, samples: 010}")
    assert (spec.calibration.samples, spec.calibration.max_length) == (10, 64)


BOMB = "model: a/b\nmetadata:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20)
)


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("model: a/b\nverify: null\nmodel: c/d\n", "duplicate_field", "line 1 and again on line 3"),
        ('{"model": "a/b",\n"model": "c/d"}', "duplicate_field", "line 2"),
        ("model: a/b\nmethod:\n  bits: 4\n\tqep: true\n", "invalid_syntax", "Line 4"),
        ('{"model": "a/b"\n"verify": null}', "invalid_syntax", "Line 2 is not valid JSON"),
        ("model: a/b\n---\nmodel: c/d\n", "invalid_syntax", "line 3"),
        ("model: !!python/object/apply:os.getcwd []\n", "invalid_syntax", "tag"),
        ("model: a/b\nmetadata: {a: \x07}\n", "invalid_syntax", "Line 2"),
        ("model: a/b\n\nmethod:\n  groupsize: 64\n", "unknown_field", "Line 4"),
        ("model: a/b\nverify: null\npublish: {repo: a/c}\n", "invalid_value", "Line 3"),
        (BOMB, "spec_too_complex", "10,000"),
        ("model: a/b\nmetadata: &m {self: *m}\n", "spec_too_complex", "32"),
        ("[" * 100_000, "spec_too_complex", "32"),
        ("#" * (MAX_SPEC_BYTES + 1), "spec_too_large", "256"),
        ("# nothing\n", "invalid_spec", "empty"),
        ("- model: a/b\n", "invalid_spec", "list"),
    ],
    ids=lambda value: value[:16],
)
def test_refusals_name_the_cause(text, code, said):
    with pytest.raises(InvalidSpecError) as caught:
        decode_spec(text.encode())
    assert caught.value.problem.code == code
    assert said in caught.value.problem.message


def test_paths_resolve_against_the_file_only(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    path = tmp_path / "specs" / "a.yaml"
    path.parent.mkdir()
    path.write_text("model: ../model\nwrapper_from: ~/wrapper\ncalibration: {dataset: ./data.csv}\n")
    spec = read_spec_file(path)
    found = [spec.model, spec.wrapper_from, spec.calibration.dataset]
    assert found == [str(tmp_path / name) for name in ("model", "home/wrapper", "specs/data.csv")]
    assert decode_spec(path.read_bytes()).model == "../model"


def test_a_missing_file_is_a_problem(tmp_path):
    with pytest.raises(InvalidSpecError, match="No such file"):
        read_spec_file(tmp_path / "none.yaml")


def test_a_pasted_data_set_page_is_its_id():
    spec = decode_spec(b"model: a/b\ncalibration: {dataset: https://huggingface.co/datasets/allenai/c4}")
    assert spec.calibration.dataset == "allenai/c4"
