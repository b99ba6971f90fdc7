"""Is the source a whole, unquantized language model?"""

from collections import defaultdict
from collections.abc import Iterator

from app.core.dtypes import FLOAT_DTYPES
from app.core.families import Family
from app.core.families.generic import WITHOUT_LINEAR_LAYERS
from app.core.model.anatomy import QUANTIZABLE_ROLES, Anatomy, Linear, Role
from app.core.model.files import ModelFiles
from app.core.plan.draft import Draft
from app.core.plan.findings import Findings
from app.core.text import some_of

_PACKED_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".quant_map", ".scales")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_MOST_UNRECOGNISED = 0.05


def quantization_of(files: ModelFiles) -> str | None:
    """How a model is already quantized, if it is."""
    for config in (files.config, files.text_config):
        if stated := config.get("quantization_config") or config.get("compression_config"):
            return str(stated.get("quant_method", "see its config")) if isinstance(stated, dict) else "see its config"
    for name, tensor in files.tensors.items():
        if name.endswith(_PACKED_SUFFIXES) or (name.endswith("proj.weight") and tensor.dtype not in FLOAT_DTYPES):
            return f"it holds {name} as {tensor.dtype}"
    return None


def check_source(draft: Draft, findings: Findings) -> None:
    source, files = draft.source, draft.source.files
    if not any(name in files.sizes for name in _TOKENIZER_FILES):
        hint = "Put the model's tokenizer files beside its weights."
        findings.refuse("missing_tokenizer", "model", "The model has no tokenizer files.", hint)
    _check_family(draft, findings)
    _check_complete(draft, findings)
    if source.family.known and (contradictions := list(_contradictions(draft))):
        message = f"The config and the weights are not of one model: {'; '.join(contradictions)}."
        findings.refuse("invalid_config", "model", message, "Use the config.json that was saved with these weights.")
    _check_coverage(source, findings)
    if "vision_config" in draft.contents.config and not draft.contents.has_vision:
        findings.warn(
            "no_vision_weights",
            "model",
            "The checkpoint has a composite config but no vision weights, so it needs --language-model-only.",
            "For images, use save_format: full_wrapper with a wrapper_from model that has the vision tower."
            if source.family.wrapper
            else "For images, start from a model that has its vision tower.",
        )


def _check_family(draft: Draft, findings: Findings) -> None:
    files = draft.source.files
    architectures = str(files.config.get("architectures") or "ForCausalLM")
    generates = any(kind in architectures for kind in ("CausalLM", "ConditionalGeneration", "LMHead"))
    if files.model_type in ("", *WITHOUT_LINEAR_LAYERS) or not generates or files.config.get("is_encoder_decoder"):
        message = f"`{files.model_type or 'no model_type'}` is not a decoder-only language model of Linear layers."
        if draft.source.family.known:
            message = f"The config's architecture is {architectures}, which generates no text."
        findings.refuse("unsupported_architecture", "model", message, "Choose a causal language model.")
        return
    if draft.source.family.known:
        return
    message = (
        f"`{files.model_type}` is not a known family, so generic rules choose the modules, "
        "and the lowest vLLM that loads it is not known."
    )
    hint = "Read the plan's module groups. The audit and the verification still gate the result."
    if "auto_map" in files.config and not draft.spec.trust_remote_code:
        hint += " If transformers lacks this architecture, the model needs trust_remote_code."
    findings.warn("unknown_family", "model", message, hint)


def _check_complete(draft: Draft, findings: Findings) -> None:
    source = draft.source
    layers: defaultdict[int | None, list[Linear]] = defaultdict(list)
    for linear in source.linears:
        layers[linear.layer].append(linear)
    missing: list[str] = []
    for number in range(min(draft.dimensions.layers, 4096)):
        if number not in layers:
            missing.append(f"layer {number}")
        elif source.family.known:
            missing += _missing_from_layer(source.family, number, layers[number])
    if source.family.known and not source.tensors_of(Role.EMBEDDINGS):
        missing.append("the embeddings")
    if (source.settings | source.files.config).get("tie_word_embeddings") is False and not source.tensors_of(
        Role.LM_HEAD
    ):
        missing.append("lm_head")
    if missing and source.linears:
        message = f"The config describes {some_of(missing)}, which the weights lack."
        findings.refuse("missing_weights", "model", message, "Download or save the whole model again.")


def _contradictions(draft: Draft) -> Iterator[str]:
    source, shape, settings = draft.source, draft.dimensions, draft.source.settings
    deepest = max((linear.layer or 0 for linear in source.linears), default=0)
    if deepest >= shape.layers:
        yield f"it states {shape.layers} layers, and they have {deepest + 1}"
    dense = not source.tensors_of(Role.EXPERTS)
    implied = {
        ("o_proj", "rows"): ("hidden_size", shape.hidden),
        ("o_proj", "columns"): ("num_attention_heads x head_dim", shape.heads.count * shape.heads.width),
        ("k_proj", "rows"): ("num_key_value_heads x head_dim", shape.heads.key_value * shape.heads.width),
        ("down_proj", "columns"): ("intermediate_size", settings.get("intermediate_size") if dense else None),
        ("lm_head", "rows"): ("vocab_size", settings.get("vocab_size")),
    }
    examples = {item.projection: item for item in source.linears if item.role in (*QUANTIZABLE_ROLES, Role.LM_HEAD)}
    for (projection, side), (name, stated) in implied.items():
        if stated and projection in examples and (found := getattr(examples[projection], side)) != stated:
            yield f"{name} is {stated!r:.20}, and {projection} has {found} {side}"


def _missing_from_layer(family: Family, number: int, linears: list[Linear]) -> Iterator[str]:
    """transformers would fill these with random weights, and say so only in a log line."""
    blocks: defaultdict[tuple[Role, str], set[str]] = defaultdict(set)
    for linear in linears:
        if linear.role in QUANTIZABLE_ROLES:
            blocks[linear.role, linear.name.rpartition(".")[0]].add(linear.projection)
    for (_, block), present in blocks.items():
        whole = next((whole for whole in family.blocks if present <= whole), present)
        yield from (f"{block}.{projection}" for projection in sorted(whole - present))
    roles = [role for role, _ in blocks]
    routed = sum(linear.rows for linear in linears if linear.role is Role.ROUTERS)
    if Role.ATTENTION not in roles:
        yield f"the attention of layer {number}"
    if (lost := routed - roles.count(Role.EXPERTS)) > 0:
        yield f"{lost} of the {routed} experts of layer {number}"
    elif Role.MLP not in roles and Role.EXPERTS not in roles:
        yield f"the MLP of layer {number}"


def _check_coverage(source: Anatomy, findings: Findings) -> None:
    names = source.tensors_of(Role.UNRECOGNISED)
    unrecognised = sum(source.files.tensors[name].elements for name in names)
    known = sum(linear.elements for linear in source.linears if linear.role in QUANTIZABLE_ROLES)
    if unrecognised > _MOST_UNRECOGNISED * (known + unrecognised):
        findings.refuse(
            "unrecognised_weights",
            "model",
            f"{unrecognised / (known + unrecognised):.0%} of the decoder's weights ({some_of(names, 2)}) have a layout "
            "that is not recognised, and would stay unquantized.",
            "Save the model with one Linear layer for each projection, or add its family to Quantkiln.",
        )
