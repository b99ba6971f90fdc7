"""Find the planned modules in a quantizer's output, in whatever namespace it saved them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.model.anatomy import Role
from app.core.model.contents import Contents
from app.core.model.files import read_header
from app.core.model.folder import folder_reader
from app.core.model.headers import Tensor
from app.core.model.positions import Position, position_of
from app.core.model.smoothing import FACTORS_PART
from app.core.text import some_of
from workers.steps.export.shards import Entry


@dataclass(frozen=True)
class QuantizerOutput:
    weights: list[Entry]  # These are the packed, rewritten and added tensors, under their saved names.
    smoothing_factors: list[Entry]


def read_output(folder: Path, contents: Contents) -> QuantizerOutput:
    tensors = _tensors_in(folder)

    def take(name: str, saved_as: str) -> Entry:
        if name not in tensors:
            raise _differs(f"did not write {name}")
        return Entry(saved_as, folder, tensors.pop(name))

    unpacked = [take(name, contents.naming.rename(name, Role.SMALL)) for name in (*contents.rewritten, *contents.added)]
    factors = [take(f"{site.name}.{FACTORS_PART}", site.name) for site in contents.sites]
    return QuantizerOutput([*unpacked, *_packed_entries(folder, tensors, contents)], factors)


def _packed_entries(folder: Path, tensors: dict[str, Tensor], contents: Contents) -> Iterator[Entry]:
    planned = {_place_of(linear.name): linear for linear in contents.quantized}
    wanted = {
        place: contents.treatments[linear.name].scheme.parts(linear.rows, linear.columns)
        for place, linear in planned.items()
    }
    known_parts = set().union(*wanted.values())
    found: defaultdict[Position | str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part in known_parts:
            found[_place_of(module)][part] = tensor

    if missing := [planned[place].name for place, parts in wanted.items() if parts.keys() - found.get(place, {})]:
        raise _differs(f"left {len(missing)} planned modules unquantized: {some_of(missing)}")
    if extra := found.keys() - planned.keys():
        raise _differs(f"quantized {len(extra)} modules that the plan leaves alone: {some_of(extra)}")
    for place, linear in planned.items():
        for part in wanted[place]:
            yield Entry(f"{contents.naming.rename(linear.name, linear.role)}.{part}", folder, found[place][part])


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= read_header(path.name, path.stat().st_size, folder_reader(folder))
    return tensors


def _place_of(module: str) -> Position | str:
    return position_of(module) or module


def _differs(what: str) -> QuantkilnError:
    return QuantkilnError("quantizer_mismatch", f"The quantizer {what}.", "Try another `backend`.")
