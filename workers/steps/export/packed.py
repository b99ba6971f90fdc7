"""Find the planned modules in a quantizer's output, in whatever namespace it saved them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.model.contents import Contents
from app.core.model.files import read_header
from app.core.model.folder import folder_reader
from app.core.model.headers import Tensor
from app.core.model.positions import Position, position_of
from app.core.plan.types import WeightFormat
from app.core.text import some_of
from workers.steps.export.shards import Entry

PACKED_PARTS: dict[WeightFormat, tuple[str, ...]] = {
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
    "pack-quantized": ("weight_packed", "weight_scale", "weight_shape"),
    "nvfp4-pack-quantized": ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
}


def packed_entries(folder: Path, contents: Contents, weight_format: WeightFormat) -> Iterator[Entry]:
    parts = PACKED_PARTS[weight_format]
    found: defaultdict[Position | None, dict[str, Tensor]] = defaultdict(dict)
    for path in sorted(folder.glob("*.safetensors")):
        for name, tensor in read_header(path.name, path.stat().st_size, folder_reader(folder)).items():
            module, _, part = name.rpartition(".")
            if part in parts:
                found[position_of(module)][part] = tensor

    planned = {position_of(linear.name): linear for linear in contents.quantized}
    if missing := [linear.name for position, linear in planned.items() if len(found.get(position, ())) < len(parts)]:
        raise _differs(f"left {len(missing)} planned modules unquantized: {some_of(missing)}")
    if extra := found.keys() - planned.keys():
        raise _differs(f"quantized {len(extra)} modules that the plan leaves alone: {some_of(extra)}")
    for position, linear in planned.items():
        for part in parts:
            yield Entry(f"{contents.naming.rename(linear.name, linear.role)}.{part}", folder, found[position][part])


def _differs(what: str) -> QuantkilnError:
    return QuantkilnError("quantizer_mismatch", f"The quantizer {what}.", "Try another `backend`.")
