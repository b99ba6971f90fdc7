"""A projection's place in the decoder, whatever prefix and expert names a library gives it."""

import re

from app.core.families import FAMILIES, Family
from app.core.model.anatomy import outside_decoder

_IN_LAYER = re.compile(r"\.(\d{1,8})\.(.+)")
_EXPERT = re.compile(r"\bexperts\.(\d+)\.(\w+)$")
_EXPERT_PROJECTIONS = {
    own: usual
    for family in FAMILIES
    for own, usual in zip(family.expert_projections, Family.expert_projections, strict=True)
}

Position = tuple[int, str]


def position_of(module: str) -> Position | None:
    """`(3, "self_attn.q_proj")` or `(3, "experts.7.up_proj")`. None outside the language model's layers."""
    in_layer = _IN_LAYER.search(module)
    if in_layer is None or outside_decoder(module):
        return None
    path = in_layer[2]
    if expert := _EXPERT.search(path):
        path = f"experts.{expert[1]}.{_EXPERT_PROJECTIONS.get(expert[2], expert[2])}"
    return int(in_layer[1]), path
