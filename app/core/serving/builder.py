"""The one builder behind the published serve command and the tested one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from packaging.version import Version

from app.core.families import family_of
from app.core.plan.types import AcceptedPlan
from app.core.serving.command import ServeCommand, Setting
from app.core.spec import Spec
from app.core.spec.proof import FIXED_KV_CACHE_SINCE_VLLM, Serve

# Settings that come and go with a flag.
_FOLLOWERS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--disable-custom-all-reduce": "--tensor-parallel-size",
    "NCCL_P2P_DISABLE": "--tensor-parallel-size",
    "NCCL_IB_DISABLE": "--tensor-parallel-size",
}


@dataclass(frozen=True)
class Parsers:
    tool_call: str | None
    reasoning: str | None


@dataclass(frozen=True)
class Adaptation:
    """What a worker changes in order to run the command: values for `serve` fields, each with its reason."""

    changes: Mapping[str, tuple[object, str]] = field(default_factory=dict)
    flags: tuple[Setting, ...] = ()
    variables: tuple[Setting, ...] = ()

    @property
    def reasons(self) -> dict[str, str]:
        """By the name of each flag or variable that a change can alter or remove."""
        reasons = {f"--{name.replace('_', '-')}": reason for name, (_, reason) in self.changes.items()}
        return reasons | {name: reasons[flag] for name, flag in _FOLLOWERS.items() if flag in reasons}

    def apply(self, serve: Serve) -> Serve:
        return serve.model_copy(update={name: value for name, (value, _) in self.changes.items()})


def parsers_for(serve: Serve, plan: AcceptedPlan) -> Parsers:
    family = family_of(plan.source.model_type)
    return Parsers(
        family.tool_call_parser if serve.tool_call_parser == "auto" else serve.tool_call_parser,
        family.reasoning_parser if serve.reasoning_parser == "auto" else serve.reasoning_parser,
    )


def build_serve_command(
    spec: Spec, plan: AcceptedPlan, model: str, adaptation: Adaptation | None = None
) -> ServeCommand:
    """The command that serves `model`, a folder or a Hub id. Without `adaptation` it is the one to publish."""
    adaptation = adaptation or Adaptation()
    serve = adaptation.apply(spec.serve)
    family = family_of(plan.source.model_type)
    parsers = parsers_for(serve, plan)

    flags = [*_model_flags(spec, serve, plan), *_hardware_flags(serve), *_parser_flags(parsers)]
    for flag in flags:
        if flag.name not in _FOLLOWERS:
            flag.reason = adaptation.reasons.get(flag.name, flag.reason)
    lowest = plan.output.min_vllm
    if lowest and serve.kv_cache_memory_bytes:
        lowest = max(lowest, FIXED_KV_CACHE_SINCE_VLLM, key=Version)
    needed = {family.parser_packages.get(name or "") for name in (parsers.tool_call, parsers.reasoning)}
    return ServeCommand(
        model=model,
        flags=[*flags, *adaptation.flags],
        variables=[*_variables(serve), *adaptation.variables],
        min_vllm=lowest,
        packages=sorted(package for package in needed if package),
        notes=list(_notes(serve, plan)),
    )


def _flag(name: str, value: object, reason: str) -> Setting:
    return Setting(name=name, value=None if value is None else str(value), reason=reason)


def _model_flags(spec: Spec, serve: Serve, plan: AcceptedPlan) -> Iterator[Setting]:
    if serve.dtype == "float16":
        yield _flag("--dtype", serve.dtype, "Activations in float16, for which the kernels are faster on Ampere.")
    elif serve.dtype == "bfloat16":
        yield _flag("--dtype", serve.dtype, "Activations in bfloat16, which does not overflow where float16 does.")
    context = serve.max_model_len or plan.serving.max_model_len
    yield _flag("--max-model-len", context, "The longest request. The KV cache must hold at least one of this length.")
    if cache := plan.assignment.kv_cache:
        yield _flag("--kv-cache-dtype", cache, "Halves the KV cache, with the scales that were calibrated for it.")
    if plan.output.language_model_only:
        yield _flag("--language-model-only", None, "The config has a vision tower, but there are no weights for it.")
    if spec.trust_remote_code:
        yield _flag("--trust-remote-code", None, "The model ships Python code of its own.")
    if serve.enable_prefix_caching:
        yield _flag("--enable-prefix-caching", None, "Requests that begin alike reuse each other's KV cache.")
    elif serve.enable_prefix_caching is False:
        yield _flag("--no-enable-prefix-caching", None, "Every prompt is computed afresh.")


def _hardware_flags(serve: Serve) -> Iterator[Setting]:
    if (gpus := serve.tensor_parallel_size) > 1:
        yield _flag("--tensor-parallel-size", gpus, f"Splits the weights and the KV cache over {gpus} GPUs.")
    if (replicas := serve.data_parallel_size) > 1:
        yield _flag("--data-parallel-size", replicas, f"Runs {replicas} replicas behind one address.")
    if not serve.peer_to_peer and serve.layout.gpus > 1:
        yield _flag("--disable-custom-all-reduce", None, "vLLM's own all-reduce hangs without peer-to-peer links.")
    if share := serve.memory_share:
        reason = (
            "The share of each GPU for weights, activations and KV cache."
            if serve.gpu_memory_utilization
            else "The host shares this memory, and vLLM's default share gets the process killed."
        )
        yield _flag("--gpu-memory-utilization", share, reason)
    if size := serve.kv_cache_memory_bytes:
        yield _flag("--kv-cache-memory-bytes", size, "A fixed KV cache leaves the rest of the GPU to other programs.")
    if limit := serve.max_num_seqs:
        yield _flag("--max-num-seqs", limit, "Bounds the requests that run at once, and so their memory.")
    if serve.enforce_eager:
        yield _flag("--enforce-eager", None, "Starts sooner and in less memory. Without it, CUDA graphs decode faster.")


def _parser_flags(parsers: Parsers) -> Iterator[Setting]:
    if parsers.tool_call:
        yield _flag("--enable-auto-tool-choice", None, "Lets the model decide when to call a tool.")
        yield _flag("--tool-call-parser", parsers.tool_call, "Turns the model's tool-call markup into `tool_calls`.")
    if parsers.reasoning:
        yield _flag("--reasoning-parser", parsers.reasoning, "Returns the model's thinking apart from its answer.")


def _variables(serve: Serve) -> Iterator[Setting]:
    if not serve.peer_to_peer and serve.layout.gpus > 1:
        yield _flag("NCCL_P2P_DISABLE", 1, "NCCL hangs trying peer-to-peer links that the GPUs do not have.")
        yield _flag("NCCL_IB_DISABLE", 1, "Keeps NCCL on shared memory instead of looking for InfiniBand.")


def _notes(serve: Serve, plan: AcceptedPlan) -> Iterator[str]:
    yield "No `--quantization` flag is needed: vLLM reads the format from config.json."
    for scheme in plan.schemes:
        if scheme.weights_only_on:
            yield (
                f"The activations of {scheme.label} need {scheme.native_on[0]} or later. "
                "On older GPUs vLLM runs the weights only."
            )
    if serve.layout.gpus > 1 and serve.peer_to_peer:
        yield (
            "If it hangs on GPUs without peer-to-peer links, set `NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1` "
            "and add `--disable-custom-all-reduce`."
        )
    elif serve.layout.gpus > 1:
        yield "On NVLink, drop the two NCCL variables and `--disable-custom-all-reduce`."
    if switch := family_of(plan.source.model_type).reasoning_switch:
        yield f'A request turns thinking off with `"chat_template_kwargs": {{"{switch}": false}}`.'
