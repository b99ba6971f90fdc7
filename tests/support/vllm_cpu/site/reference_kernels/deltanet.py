"""Gated DeltaNet in float16, token by token. vLLM 0.32's CPU kernels for it take only bfloat16."""

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

_native = gdn_attention.cpu_gdn_attention_core


# torch derives the operator's schema from these annotations.
def _core(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    context = get_forward_context()
    if mixed_qkv.dtype == torch.bfloat16 or context.attn_metadata is None:
        _native(mixed_qkv, b, a, core_attn_out, layer_name)
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    for request in range(batch.num_decodes + batch.num_prefills):
        span = slice(*batch.non_spec_query_start_loc[request : request + 2].tolist())
        slot = int(batch.non_spec_state_indices_tensor[request])
        history, memory = gdn_attention._conv_buffer_view(layer)[slot], gdn_attention._ssm_state_view(layer)[slot]
        if request >= batch.num_decodes and not batch.has_initial_state[request]:
            history.zero_()
            memory.zero_()
        convolved = _convolve(layer, mixed_qkv[span].float(), history)
        core_attn_out[span] = _recur(layer, convolved, b[span].float(), a[span].float(), memory)


def _convolve(layer, x, history):
    weight = gdn_attention._unpacked_conv_weight(layer).float()
    joined = torch.cat([history.float(), x.T], dim=1)
    history.copy_(joined[:, -history.shape[1] :])
    return functional.silu(functional.conv1d(joined[None], weight[:, None], groups=len(weight))[0].T)


def _recur(layer, x, b, a, memory):
    queries, keys, values = (part[0] for part in layer.rearrange_mixed_qkv(x.contiguous()))
    sharing = values.shape[1] // keys.shape[1]
    queries, keys = (
        (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(sharing, dim=1)
        for part in (queries, keys)
    )
    decays = (-layer.A_log.float().exp() * functional.softplus(a + layer.dt_bias.float())).exp()
    state, outputs = memory.float(), []
    for query, key, value, decay, rate in zip(queries, keys, values, decays, b.sigmoid(), strict=True):
        state = state * decay[:, None, None]
        surprise = (value - torch.einsum("hk,hkv->hv", key, state)) * rate[:, None]
        state = state + key[:, :, None] * surprise[:, None, :]
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / key.shape[-1] ** 0.5)
    memory.copy_(state)
    return torch.stack(outputs)


def install():
    gdn_attention.cpu_gdn_attention_core = _core
