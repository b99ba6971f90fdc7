import json
import os

import pytest

from app.core.errors import QuantkilnError
from app.core.model.files import INDEX_FILE
from app.hub import locate_model
from tests.support.shapes import shaped_model, write_tensors


def locate(folder, revision=None):
    return locate_model(str(folder), revision, token=None, roots=None)


def pickle_only(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def truncate(folder):
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)


def index_of(*shards):
    def write(folder):
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        write_tensors(folder / "b.safetensors", {"lm_head.weight": [128, 256]})
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))

    return write


@pytest.mark.parametrize(
    ("damage", "code", "says"),
    [
        (pickle_only, "pickled_weights", "save_pretrained"),
        (truncate, "corrupt_weights", "bytes but it has"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1\noid"), "corrupt_weights", "git lfs pull"),
        (lambda folder: (folder / "model.safetensors").unlink(), "missing_weights", "safetensors"),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "not_a_model", "adapter"),
        (lambda folder: (folder / "config.json").write_text("{"), "invalid_config", "line 1"),
        (index_of("a.safetensors", "c.safetensors"), "missing_weights", "c.safetensors"),
        (index_of("a.safetensors", "b.safetensors"), "corrupt_weights", "more than one file"),
    ],
)
def test_a_broken_folder_is_refused_by_name(tmp_path, damage, code, says):
    shaped_model(tmp_path)
    damage(tmp_path)
    with pytest.raises(QuantkilnError) as refusal:
        locate(tmp_path)
    problem = refusal.value.problem
    assert problem.code == code
    assert says in f"{problem.message} {problem.hint}"


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(QuantkilnError, match="no revision `v2`"):
        locate(shaped_model(tmp_path), "v2")


def test_the_licence_comes_from_the_card_and_the_fingerprint_follows_the_files(tmp_path):
    before = locate(shaped_model(tmp_path)).ref
    (tmp_path / "README.md").write_text("---\r\nlicense: mit\r\n---\r\n# Model")
    (tmp_path / "tokenizer.json").write_text('{"changed": true}')
    after = locate(tmp_path).ref
    assert (before.license, after.license) == (None, "mit")
    assert before.fingerprint != after.fingerprint


@pytest.mark.parametrize("name", ["config.json", "README.md", "chat_template.jinja"])
def test_a_file_that_may_not_be_read_is_a_named_error(tmp_path, monkeypatch, name):
    shaped_model(tmp_path)
    (tmp_path / name).touch()
    real_open = os.open

    def guarded_open(path, *flags, **options):  # Permissions do not bind root.
        if path == name:
            raise PermissionError(13, "Permission denied")
        return real_open(path, *flags, **options)

    monkeypatch.setattr(os, "open", guarded_open)
    with pytest.raises(QuantkilnError, match="Permission denied") as caught:
        locate(tmp_path)
    assert caught.value.problem.code == "model_unreadable"
