"""Attention over an FP8 KV cache. vLLM 0.32's CPU kernels for it need AVX-512.

Keys and values really are rounded to FP8 with the checkpoint's scales, so a wrong scale shows in the answers.
"""

import torch
from vllm.logger import init_logger
from vllm.v1.attention.backends import cpu_attn

logger = init_logger("vllm.reference_kernels")

_FP8 = torch.float8_e4m3fn
_Backend, _Builder = cpu_attn.CPUAttentionBackendImpl, cpu_attn.CPUAttentionMetadataBuilder
_native_forward, _native_update = _Backend.forward, _Backend.do_kv_cache_update
_native_isa, _native_start = cpu_attn._get_attn_isa, _Builder.__init__


def _update(backend, layer, key, value, kv_cache, slot_mapping):
    """The cache is laid out [blocks, heads, tokens of a block, key and then value]."""
    if not backend.is_fp8_kv_cache:
        _native_update(backend, layer, key, value, kv_cache, slot_mapping)
        return
    (tokens,) = torch.where(slot_mapping >= 0)
    slots, block_size, largest = slot_mapping[tokens], kv_cache.shape[2], torch.finfo(_FP8).max
    pairs = torch.cat([key[tokens].float() / layer._k_scale_float, value[tokens].float() / layer._v_scale_float], -1)
    stored = pairs.clamp(-largest, largest).to(_FP8).view(torch.uint8)
    kv_cache.view(torch.uint8)[slots // block_size, :, slots % block_size] = stored


def _forward(backend, layer, query, key, value, kv_cache, attn_metadata, output, **options):
    if not backend.is_fp8_kv_cache or attn_metadata is None:
        return _native_forward(backend, layer, query, key, value, kv_cache, attn_metadata, output, **options)
    plain = attn_metadata.causal is True and backend.alibi_slopes is None and backend.sinks is None
    if not plain or backend.kv_cache_dtype == "fp8_e5m2":
        raise NotImplementedError("The reference attention is plain and causal, over E4M3.")
    starts = attn_metadata.query_start_loc.tolist()
    for request, length in enumerate(attn_metadata.seq_lens.tolist()):
        blocks = attn_metadata.block_table[request, : -(-length // kv_cache.shape[2])]
        stored = kv_cache.view(torch.uint8)[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        keys, values = stored.view(_FP8).float().repeat_interleave(backend.num_queries_per_kv, dim=0).chunk(2, dim=-1)
        span = slice(starts[request], starts[request + 1])
        output[span] = _attend(backend, query[span].float(), keys * layer._k_scale_float, values * layer._v_scale_float)
    return output


def _attend(backend, queries, keys, values):
    scores = torch.einsum("qhd,hkd->hqk", queries, keys) * backend.scale
    if cap := backend.logits_soft_cap:
        scores = cap * (scores / cap).tanh()
    positions = torch.arange(keys.shape[1])
    distances = positions[len(positions) - len(queries) :, None] - positions
    window = backend.sliding_window if backend.sliding_window > 0 else len(positions)
    scores.masked_fill_((distances < 0) | (distances >= window), -torch.inf)
    return torch.einsum("hqk,hkd->qhd", scores.softmax(-1), values)


def _isa(dtype, block_size, head_size=None, kv_cache_dtype=None):
    """This and the builder plan the native kernel's work, and would refuse FP8 on a CPU without AVX-512."""
    return _native_isa(dtype, block_size, head_size)


def _start_builder(builder, *args, **kwargs):
    _native_start(builder, *args, **kwargs)
    if cpu_attn.is_quantized_kv_cache(builder.kv_cache_dtype):
        logger.info_once("Using ReferenceFp8Attention for the FP8 KV cache")
        builder.kv_cache_dtype = "auto"


def install():
    _Backend.forward, _Backend.do_kv_cache_update = _forward, _update
    _Builder.__init__, cpu_attn._get_attn_isa = _start_builder, _isa
