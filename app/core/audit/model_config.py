"""Apart from `quantization_config`, config.json must describe the source's model."""

import re
from typing import Any

from app.core.audit.findings import Findings
from app.core.model.anatomy import Anatomy, Role
from app.core.model.contents import Contents, untied
from app.core.model.dimensions import dimensions_of
from app.core.model.naming import Namespace
from app.core.schemes.scheme import PACKED_PARTS

# They change nothing that a server computes.
_BOOKKEEPING = re.compile(
    r"(^|\.)(_\w+|transformers_version|use_cache|dtype|pad_token_id|initializer_range|\w*dropout|output_\w+"
    r"|return_dict|transformers\.js_config\..*|vision_config\.model_type|text_config\.architectures"
    r"|num_beams|num_beam_groups|num_return_sequences|\w*ngram_size)$"
)
# Without these a loader falls back on its class's defaults. transformers does drop some others as it saves.
_ESSENTIAL = re.compile(
    r"rope|_size$|(^|\.)num_|_eps$|_token_id$|_dim$|_bias$|_multiplier$|softcapping|_scale|depth$|layer_types|hidden_act"
    r"|model_type|architectures|auto_map|tie_word_embeddings|max_position_embeddings|expert|rout|top_?k_|norm|window"
    r"|_scalar$|_factor$|first_k_dense_replace|full_attention_interval"
)
# transformers 5 turns each of these into a list with an entry for every layer.
_SPELLED_OUT_AS = {
    "first_k_dense_replace": "mlp_layer_types",
    "sliding_window_pattern": "layer_types",
    "full_attention_interval": "layer_types",
}


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def describe_change(key: str, before: object, after: object) -> str:
    return f"{key} ({repr(before)[:60]} became {repr(after)[:60]})"


def check_model_config(contents: Contents, checkpoint: Anatomy, findings: Findings) -> None:
    wanted, saved = contents.config, checkpoint.files.config
    head_parts = {name.rpartition(".")[2] for name in checkpoint.tensors_of(Role.LM_HEAD)}
    if contents.source.ties_head and not head_parts.isdisjoint(PACKED_PARTS):
        wanted = untied(wanted)
    if contents.naming.namespace is Namespace.WRAPPED and not contents.source.composite and not contents.wrapper:
        # The composite part is its maker's own. Only the class is known.
        wanted = saved | {key: wanted[key] for key in ("text_config", "architectures", "model_type") if key in wanted}
    if wanted.get("architectures") == [None]:  # The family does not say what its language model is called.
        wanted = wanted | {"architectures": saved.get("architectures")}
    before, after = _normalised(wanted), _normalised(saved)
    defaults = _defaults(contents.source, "text_config." if "text_config" in saved else "")
    for key in before.keys() | after.keys():
        old, new = before.get(key), after.get(key)
        if old == new:
            continue
        if _is_harmful(key, before, after, defaults, bool(contents.source.tensors_of(Role.LM_HEAD))):
            findings.add("config_changed", "config.json differs from the source's", describe_change(key, old, new))
        else:
            findings.add("config_rewritten", "config.json was rewritten, to the same effect", key)


def _defaults(source: Anatomy, prefix: str) -> dict[str, Any]:
    """What a loader takes for a setting of the language model that a config leaves out."""
    defaults = source.family.config_defaults
    if source.family.known:
        shape = dimensions_of(source)
        defaults = {"num_key_value_heads": shape.heads.count, "head_dim": shape.hidden // shape.heads.count} | defaults
    return {prefix + key: value for key, value in _normalised(defaults).items() if key != "tie_word_embeddings"}


def _is_harmful(
    key: str, before: dict[str, Any], after: dict[str, Any], defaults: dict[str, Any], has_head: bool
) -> bool:
    old, new = before.get(key), after.get(key)
    if key.endswith("dtype") and new not in (None, "bfloat16", "float16", "float32"):
        return "transformers.js" not in key
    if _BOOKKEEPING.search(key):
        return False
    if key.endswith("tie_word_embeddings") and key not in before:
        return new is True and has_head and before.get("tie_word_embeddings") is not True
    if key.endswith("token_id") and old is not None and new is not None:
        return as_set(old) != as_set(new)
    section, dot, name = key.rpartition(".")
    if name == "sliding_window" and (defaults | before).get(f"{section}{dot}use_sliding_window") is False:
        return False
    if key in defaults and (key not in before or key not in after):
        return ((defaults | before)[key] or None) != ((defaults | after)[key] or None)
    if key not in before:
        # Saving spells out the class's defaults, and none of those stretches positions or runs code.
        return key.endswith(("rope_parameters.rope_type", "rope_parameters.factor")) or "auto_map" in key
    if key not in after:
        if name in _SPELLED_OUT_AS:
            return f"{section}{dot}{_SPELLED_OUT_AS[name]}" not in after
        moved = old == after.get(key.removeprefix("text_config."), after.get(f"text_config.{key}"))
        return old is not False and bool(_ESSENTIAL.search(key)) and not (moved and key.endswith("embeddings"))
    # Classes fill in a null by derivation, which a window never is.
    return old is not None or key.endswith(("sliding_window", "softcapping"))


def as_set(ids: Any) -> set[str]:
    return {str(item) for item in (ids if isinstance(ids, list) else [ids]) if item is not None}


def _normalised(config: dict[str, Any]) -> dict[str, Any]:
    """Flat, and with the spellings of transformers 4 turned into those of 5."""
    result: dict[str, Any] = {}
    for key, value in flatten(config).items():
        if "quantization_config" in key:
            continue
        key = key.replace("torch_dtype", "dtype").replace("rope_scaling", "rope_parameters")
        key = re.sub(r"rope_parameters\.type$", "rope_parameters.rope_type", key)
        if "rope_parameters" not in key:
            key = re.sub(r"(^|\.)(rope_theta|partial_rotary_factor)$", r"\1rope_parameters.\2", key)
            key = key.replace("rope_local_base_freq", "rope_parameters.sliding_attention.rope_theta")
        key = key.replace("rope_parameters.full_attention.", "rope_parameters.")
        if key.endswith("rope_type") and value in ("default", "mrope", "axial"):
            continue
        # Where both spellings stand and disagree, neither may hide the other.
        result[key] = value if result.get(key, value) == value else [result[key], value]
    return result
