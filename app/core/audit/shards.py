"""The index and the weight files must tell the same story."""

from pathlib import Path

from app.core.audit.findings import Findings
from app.core.errors import QuantkilnError
from app.core.model.files import INDEX_FILE, ModelFiles, read_json
from app.core.model.folder import folder_reader


def check_shards(folder: Path, files: ModelFiles, findings: Findings) -> None:
    used = set(files.weight_files)
    for name in files.sizes:
        weights = name.endswith(".safetensors") or (name.startswith("pytorch_model") and name.endswith(".bin"))
        if weights and "/" not in name and name not in used:
            findings.add("leftover_file", "Weight files are no part of the checkpoint", name)
    if INDEX_FILE not in files.sizes:
        return
    try:
        index = read_json(INDEX_FILE, folder_reader(folder))
    except QuantkilnError as error:
        findings.add("index_mismatch", error.problem.message)
        return
    listed = index.get("weight_map")
    listed = listed if isinstance(listed, dict) else {}
    for name in listed.keys() - files.tensors.keys():
        findings.add_tensor("index_mismatch", "The index lists tensors that are not on disk", name)
    for name, tensor in files.tensors.items():
        if name not in listed:
            findings.add_tensor("index_mismatch", "The index leaves out tensors", name)
        elif listed[name] != tensor.file:
            findings.add_tensor("index_mismatch", "The index puts tensors in the wrong file", name, f"in {tensor.file}")
    metadata = index.get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    # Writers count either the tensors or the whole files. No loader reads the figure.
    if total not in (None, files.tensor_bytes, sum(files.sizes[name] for name in used)):
        findings.add("index_size", f"The index gives total_size {total}, but the tensors have {files.tensor_bytes}.")
