"""All that is known about each model family. Each file here names its own `FAMILIES`."""

from app.core.families.family import Family
from app.core.families.generic import GENERIC
from app.core.folders import gather

FAMILIES: tuple[Family, ...] = gather(__name__, "FAMILIES")
_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}


def family_of(model_type: str) -> Family:
    return _BY_MODEL_TYPE.get(model_type, GENERIC)


__all__ = ["FAMILIES", "Family", "family_of"]
