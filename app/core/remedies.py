"""pydantic's complaints, said as what to do about them."""

from pydantic_core import ErrorDetails

_REMEDIES = {
    "missing": "Add it.",
    "literal_error": "Give {expected}.",
    "greater_than": "Give a number above {gt}.",
    "greater_than_equal": "Give {ge} or more.",
    "less_than": "Give a number below {lt}.",
    "less_than_equal": "Give {le} or less.",
    "string_too_short": "Give at least {min_length} character(s).",
    "string_too_long": "Give at most {max_length} characters.",
    "too_short": "Give at least {min_length} item(s).",
    "too_long": "Give at most {max_length} items.",
    "string_type": "Give text. In YAML, put quotes around what looks like a number.",
    "list_type": "Give a list, such as `[a, b]`.",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "Give a whole number."),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number"), "Give a finite number."),
    **dict.fromkeys(("bool_type", "bool_parsing"), "Give true or false."),
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "Give a mapping, such as `{{name: value}}`."),
}


def remedy_for(error: ErrorDetails) -> str:
    if error["type"] in _REMEDIES:
        return _REMEDIES[error["type"]].format_map(error.get("ctx", {}))
    # Our own validators word their reasons as remedies already.
    reason = error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{reason[:1].upper()}{reason[1:]}."
