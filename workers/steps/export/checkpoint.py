"""The checkpoint: what the quantizer wrote, and everything else from the source, byte for byte."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

from app.core.model.contents import Contents
from app.core.model.quantization_config import config_files
from app.core.model.smoothing import FACTORS_FILE
from app.core.reports import ExportReport
from workers.steps.contents import planned_contents
from workers.steps.context import StepContext
from workers.steps.export.packed import read_output
from workers.steps.export.shards import Entry, write_file, write_shards


def export(context: StepContext) -> None:
    started = time.monotonic()
    workspace = context.workspace
    contents = planned_contents(context)
    output = read_output(workspace.packed, contents)
    entries = list(output.weights)
    for name, item in contents.carried.items():
        entries.append(Entry(name, workspace.wrapper if item.lent else workspace.source, item.tensor))

    checkpoint = workspace.checkpoint
    checkpoint.mkdir()
    write_shards(entries, checkpoint, lambda done, total: context.progress("Writing shards", done, total))
    if output.smoothing_factors:
        write_file(output.smoothing_factors, checkpoint / FACTORS_FILE)
    _write_side_files(context, contents)
    for name, settings in config_files(contents).items():
        _write_json(checkpoint / name, settings)

    sizes = [path.stat().st_size for path in checkpoint.rglob("*") if path.is_file()]
    seconds = round(time.monotonic() - started, 2)
    context.report("export", ExportReport(bytes=sum(sizes), files=len(sizes), tensors=len(entries), seconds=seconds))
    shutil.rmtree(workspace.packed)  # The upload that follows may need the space.


def _write_side_files(context: StepContext, contents: Contents) -> None:
    workspace = context.workspace
    for folder, names in ((workspace.source, contents.side_files), (workspace.wrapper, contents.lent_files)):
        for name in names:
            (workspace.checkpoint / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, workspace.checkpoint / name)
    for name, settings in contents.generated_files.items():
        context.warn(f"Neither the source nor a wrapper_from model has {name}, so the family's default was written.")
        _write_json(workspace.checkpoint / name, settings)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
