"""The source in the layout that the libraries expect of its family."""

from app.core.model.files import CONFIG_FILE
from app.core.model.weights import Weights
from workers.steps.export.shards import Entry, write_shards
from workers.steps.quantize.task import Task


def library_source(task: Task) -> str:
    """gptqmodel 7.6 and llmcompressor 0.15 fill experts with random weights, and say nothing, when a family that is
    published one expert at a time arrives fused. They are given a copy with the experts apart.
    """
    source, original = task.contents.source, task.context.workspace.source.resolve()
    if not source.needs_unfusing:
        return str(original)
    task.context.progress("Unpacking fused experts")
    tensors = source.files.tensors
    entries = [Entry(name, original, tensor) for name, tensor in tensors.items() if name not in source.fused_tensors]
    weights = Weights(original, source.files)
    fused = (linear for linear in source.linears if linear.tensor in source.fused_tensors)
    entries += [Entry(f"{linear.name}.weight", original, weights.locate(linear)) for linear in fused]
    view = task.context.folder / "unfused"
    view.mkdir()
    write_shards(entries, view, lambda done, total: None)
    for name in (CONFIG_FILE, *source.files.side_files):
        (view / name).parent.mkdir(exist_ok=True)
        (view / name).symlink_to(original / name)
    return str(view)
