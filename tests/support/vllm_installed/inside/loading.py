"""Build vLLM's model for a checkpoint and fill it with vLLM's loader, as its GPU worker would."""

import ast
from pathlib import Path

import evidence
import interface
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.model_inspection import collect_layer_backends
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype

_TRACKING = "Following weights were not initialized from checkpoint: "

# vLLM inspects each model class in a new interpreter, which would have no GPU and would import everything again.
registry._run_in_subprocess = lambda inspect: inspect()


def configure(answer, folder, flags):
    arguments = interface.parse(["serve", folder, *flags])
    arguments.model = folder
    arguments.enforce_eager = True  # Otherwise building the model sets up the compiler.
    arguments.model_loader_extra_config = {**arguments.model_loader_extra_config, "enable_weights_track": True}
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    answer |= {"max_model_len": config.model_config.max_model_len, "kv_cache_dtype": config.cache_config.cache_dtype}
    return config


def load(answer, folder, flags):
    config = configure(answer, folder, flags)
    if config.parallel_config.world_size > 1:
        raise NotImplementedError("The harness has one rank, so it cannot load a model in parallel.")
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        _join_group_of_one()
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        answer |= _choices(model)
        with evidence.watching(model) as unfilled:
            answer |= _fill(loader, model, config)
        answer |= {"unfilled": unfilled, "unplaced": evidence.unplaced(model, Path(folder))}
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    attention = {name: layer for name, layer in model.named_modules() if isinstance(layer, Attention)}
    answer["kv_scales"] = {name: [layer._k_scale_float, layer._v_scale_float] for name, layer in attention.items()}
    # An attention layer may overrule the flag with what the checkpoint's config says.
    answer["kv_cache_dtype"] = ", ".join(sorted({layer.kv_cache_dtype for layer in attention.values()}))


def _join_group_of_one():
    distributed.init_distributed_environment(1, 0, Path("rendezvous").resolve().as_uri(), 0, "gloo")
    # Which groups there are depends on the model: only one with experts gets a group for them.
    distributed.destroy_model_parallel()
    distributed.initialize_model_parallel()


def _fill(loader, model, config):
    try:
        loader.load_weights(model, config.model_config)
    except ValueError as error:
        if not str(error).startswith(_TRACKING):
            raise
        # Tracking comes last, so the rest of the evidence can still tell a false alarm from a true one.
        return {"error": f"ValueError: {error}", "untracked": sorted(ast.literal_eval(str(error)[len(_TRACKING) :]))}
    return {}


def _choices(model):
    schemes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | RoutedExperts | ParallelLMHead):
            chosen = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
            schemes[name] = "unquantized" if chosen.startswith("Unquantized") else chosen
    kernels = {name: entry.backend for entry in collect_layer_backends(model) for name in entry.modules}
    quantized = [name for name, scheme in schemes.items() if scheme != "unquantized"]
    return {"schemes": schemes, "kernels": {name: kernels.get(name) for name in quantized}}
