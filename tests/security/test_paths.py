"""Paths stay inside their roots: when a job is planned, when a worker reads it, and when its files are served."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from app.core.errors import QuantkilnError
from app.core.model import folder as model_folder
from app.core.model.files import INDEX_FILE
from app.core.model.folder import read_folder
from app.core.paths import open_real, real_path
from app.core.protocol import Workspace
from app.services import planning
from app.storage.folder import FolderStore
from tests.support.kiln import open_kiln
from tests.support.standin.model import blank_llama
from workers.runtime.sources import WeightWatch, copy_dataset
from workers.runtime.transfer import Transfer
from workers.steps.fetch import fetch

PRIVATE = "not yours"


@pytest.fixture(scope="module")
def shared_kiln(tmp_path_factory):
    with open_kiln(tmp_path_factory.mktemp("paths")) as kiln:
        yield kiln


@pytest.fixture
def kiln(shared_kiln):
    """With a new model in an empty root."""
    for folder in shared_kiln.root.parent.glob("models*"):
        shutil.rmtree(folder)
    blank_llama(shared_kiln.model)
    return shared_kiln


@pytest.fixture
def outside(kiln):
    """A twin of the model, down to sizes and times. Its name starts with the root's."""
    (kiln.model / "LICENSE").write_text("a licence")
    twin = Path(shutil.copytree(kiln.model, kiln.root.with_name("models-private") / "llama"))
    (twin / "LICENSE").write_text(PRIVATE)
    shutil.copystat(kiln.model / "LICENSE", twin / "LICENSE")
    return twin


def swap(path, target):
    path.rename(path.with_name(f".{path.name}.before"))
    path.symlink_to(target)


def swap_back(path):
    path.unlink()
    path.with_name(f".{path.name}.before").rename(path)


def codes(kiln, **fields):
    reply = kiln.client.post("/v1/plans", json=kiln.spec(**fields))
    assert PRIVATE not in reply.text
    return [problem["code"] for problem in reply.json()["problems"]]


def planned(kiln, **fields):
    kiln.submit(**fields)
    return kiln.claim(kiln.add_worker("quantize"))


def fetched(lease, folder):
    context = SimpleNamespace(plan=lease.plan, workspace=Workspace(folder / "work"), progress=lambda _: None)
    context.workspace.root.mkdir()
    fetch(context)
    return context.workspace


def refusal(call, *arguments):
    with pytest.raises(QuantkilnError) as raised:
        call(*arguments)
    assert PRIVATE not in str(raised.value)
    return raised.value.problem.code


@pytest.mark.parametrize("field", ["model", "wrapper_from", "dataset"])
def test_a_spec_cannot_name_a_place_outside_the_roots(kiln, outside, field):
    (kiln.root / "link").symlink_to(outside)
    (kiln.root / "loop").symlink_to(kiln.root / "loop")
    folders = [outside, f"{kiln.root}/../models-private/llama", kiln.root / "link", f"{kiln.root}/link/../llama"]
    for folder in [*folders, outside.parent / "missing", f"{kiln.root}/\0"]:
        fields = {"calibration": {"dataset": f"{folder}/LICENSE"}} if field == "dataset" else {field: str(folder)}
        assert "path_not_allowed" in codes(kiln, **fields), folder
    assert codes(kiln, model=str(kiln.root / "loop")) in (["path_not_allowed"], ["model_not_found"])


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "LICENSE"])
def test_a_models_file_may_link_inside_the_roots_but_not_out(kiln, outside, tmp_path, name):
    swap(kiln.model / name, outside / name)
    assert codes(kiln) == ["path_not_allowed"]
    swap_back(kiln.model / name)
    swap(kiln.model / name, shutil.copy(kiln.model / name, kiln.root / "blob"))
    source = fetched(planned(kiln), tmp_path).source
    assert (source / name).read_bytes() == (kiln.root / "blob").read_bytes()


def test_a_linked_folder_of_templates_cannot_lead_out(kiln, outside):
    (kiln.model / "additional_chat_templates").symlink_to(outside)
    assert codes(kiln) == ["path_not_allowed"]


@pytest.mark.parametrize("shard", ["../../models-private/llama/model.safetensors", "{}/model.safetensors", "link"])
def test_an_index_cannot_lead_out(kiln, outside, shard):
    (kiln.model / "model.safetensors").unlink()
    if shard == "link":
        (kiln.model / "link").symlink_to(outside / "model.safetensors")
    (kiln.model / INDEX_FILE).write_text(json.dumps({"weight_map": {"model.norm.weight": shard.format(outside)}}))
    assert codes(kiln) == ["path_not_allowed" if shard == "link" else "missing_weights"]


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_swap_just_after_the_check_is_not_followed(kiln, outside, name):
    real = real_path(kiln.model / "config.json", [kiln.root], "model")
    swap(kiln.model / name, outside / name)
    with pytest.raises(OSError, match=r"symbolic links|Not a directory"):
        open_real(real)


def test_a_swap_while_a_model_is_planned_is_not_followed(kiln, outside, monkeypatch):
    read_model = model_folder.read_model

    def swap_first(*arguments):
        swap(kiln.model / "config.json", outside / "config.json")
        return read_model(*arguments)

    monkeypatch.setattr(model_folder, "read_model", swap_first)
    assert refusal(read_folder, kiln.model, [kiln.root]) == "path_not_allowed"


def test_a_swap_while_a_data_set_is_planned_is_not_followed(kiln, outside, monkeypatch):
    (data := kiln.root / "data.txt").write_text("".join(f"Line {number} of the text.\n" for number in range(9000)))
    inspect = planning.inspect_dataset

    def swap_first(*arguments):
        swap(data, outside / "LICENSE")
        return inspect(*arguments)

    monkeypatch.setattr(planning, "inspect_dataset", swap_first)
    assert codes(kiln, calibration={"dataset": str(data), "samples": 1}, verify=None) == []


def test_a_named_pipe_holds_up_nothing(kiln):
    os.mkfifo(pipe := kiln.root / "pipe")
    with pytest.raises(OSError, match="not a file"):
        open_real(pipe)
    assert codes(kiln, calibration={"dataset": str(pipe)}) == ["dataset_not_found"]


@pytest.mark.parametrize("name", ["", "config.json", "model.safetensors", "LICENSE"])
def test_a_swap_between_the_plan_and_the_worker_fails_the_job(kiln, outside, tmp_path, name):
    lease = planned(kiln)
    swap(kiln.model / name, outside / name)
    assert refusal(fetched, lease, tmp_path) == "model_changed"


def test_a_side_file_swapped_after_the_fetch_is_not_what_the_steps_read(kiln, outside, tmp_path):
    source = fetched(planned(kiln), tmp_path).source
    swap(kiln.model / "LICENSE", outside / "LICENSE")
    assert (source / "LICENSE").read_text() == "a licence"


@pytest.mark.parametrize("change", ["file", "folder", "there and back", "rewritten"])
def test_weights_that_change_while_the_steps_run_fail_the_job(kiln, outside, tmp_path, change):
    weights = kiln.model / "model.safetensors"
    watch = WeightWatch(fetched(planned(kiln), tmp_path))
    for path in (weights, kiln.model):  # File times tick coarsely, and these must come before the change.
        os.utime(path, (1, 1))
    watch.check()
    if change == "rewritten":
        weights.write_bytes(weights.read_bytes())
    elif change == "folder":
        swap(kiln.model, outside)
    else:
        ctime = weights.stat().st_ctime_ns
        swap(weights, outside / weights.name)
        while change == "there and back" and (swap_back(weights) or weights.stat().st_ctime_ns == ctime):
            swap(weights, outside / weights.name)
    assert refusal(watch.check) == "model_changed"


def test_a_new_neighbour_or_new_permissions_fail_no_job(kiln, tmp_path):
    watch = WeightWatch(fetched(planned(kiln), tmp_path))
    for touch in (lambda: None, (kiln.model / "notes").touch, lambda: (kiln.model / "model.safetensors").chmod(0o600)):
        touch()
        assert watch.check() is None


def test_steps_read_the_data_set_that_was_planned(kiln, outside, tmp_path):
    (data := kiln.root / "data.txt").write_text(text := "".join(f"Line {number}.\n" for number in range(9000)))
    digest = planned(kiln, calibration={"dataset": str(data), "samples": 1}, verify=None).dataset_digest
    copy = copy_dataset(data, Workspace(kiln.settings.home), digest)
    swap(data, outside / "LICENSE")
    assert (copy.name, copy.read_text()) == ("data.txt", text)
    assert refusal(copy_dataset, data, Workspace(tmp_path), digest) == "dataset_changed"


def test_a_link_in_a_checkpoint_is_never_stored(outside, tmp_path):
    workspace = Workspace(tmp_path)
    workspace.checkpoint.mkdir()
    (workspace.checkpoint / "LICENSE").symlink_to(outside / "LICENSE")
    transfer = Transfer(FolderStore(tmp_path / "store"), None, lambda: None, 0)
    assert refusal(transfer.upload, "ckpt_1", workspace) == "path_not_allowed"
    assert not (tmp_path / "store").exists()


def test_an_artifact_serves_only_the_names_in_its_manifest(kiln):
    files = f"/v1/artifacts/{kiln.finished_job()['artifact']['id']}/files"
    assert kiln.client.get(f"{files}/config.json").status_code == 200
    names = ["../evidence/weights.sha256", "../../../../quantkiln.db", str(kiln.model / "config.json"), "./config.json"]
    for name in [*names, "additional_chat_templates/../config.json", "config.json\0", "..\\config.json"]:
        encoded = "".join(f"%{byte:02x}" for byte in name.encode())  # Or the client would resolve the dots itself.
        assert kiln.client.get(f"{files}/{encoded}").json()["code"] == "file_not_found", name
