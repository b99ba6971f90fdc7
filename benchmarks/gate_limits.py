"""What the quality gate measures on a sound checkpoint, and on the same one misread in ways that still boot.

usage: python benchmarks/gate_limits.py SPEC [WORKSPACE]

It builds the spec (or reuses WORKSPACE), dequantizes the result, and prints a table for docs/verification.md.
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from app.core.proof.quality import check_limits, compare
from tests.support.steps import Build
from workers.steps.verify.dequantize import dequantize
from workers.steps.verify.evidence import Baseline
from workers.steps.verify.local_model import LocalModel

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def swap_gate_and_up(layers):
    for layer in layers:
        layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


def shift_zero_points(layers):
    for module in layers.modules():
        if isinstance(module, torch.nn.Linear):
            groups = module.weight.unflatten(1, (-1, 64))
            groups += groups.abs().amax(dim=-1, keepdim=True) / 8


def drop_one_projection(layers):
    layers[len(layers) // 2].mlp.down_proj.weight.zero_()


def quantize_activations(model, checkpoint):
    """As a Blackwell GPU does: FP4 in groups of 16, under FP8 scales and the calibrated global scale."""

    def hook_for(global_scale):
        def hook(module, inputs):
            groups = inputs[0].unflatten(-1, (-1, 16))
            scales = (groups.abs().amax(dim=-1, keepdim=True) / 6 * global_scale).clamp(max=448)
            scales = scales.to(torch.float8_e4m3fn).float().clamp(min=1e-9) / global_scale
            rounded = FP4[torch.bucketize(groups.abs() / scales, (FP4[1:] + FP4[:-1]) / 2)]
            return (rounded * groups.sign() * scales).flatten(-2)

        return hook

    for file in checkpoint.glob("*.safetensors"):
        for name, value in load_file(file).items():
            if name.endswith(".input_global_scale"):
                model.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(hook_for(value))


def exact_kl(original, model, tokens):
    divergences = []
    for row in torch.from_numpy(tokens):
        log_p, log_q = (side(row[None]).logits[0, :-1].log_softmax(dim=-1) for side in (original, model))
        divergences.append((log_p.exp() * (log_p - log_q)).sum(dim=-1).mean().item())
    return np.mean(divergences)


@torch.no_grad()
def main(spec, workspace, scratch):
    build = Build.of(yaml.safe_load(spec.read_text()), workspace)
    if not build.workspace.checkpoint.exists():
        build.run_stage()
    baseline = Baseline.load(build.workspace)
    dequantize(build.workspace.checkpoint, build.plan, scratch)
    original, sound = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        for folder in (build.workspace.source, scratch)
    )
    cases = {"as built": lambda model: None}
    if build.plan.method.type == "nvfp4":
        cases["with FP4 activations"] = lambda model: quantize_activations(model, build.workspace.checkpoint)
    else:
        cases |= {
            "one down_proj lost": lambda model: drop_one_projection(model.model.layers),
            "gate and up swapped in one layer": lambda model: swap_gate_and_up(model.model.layers[1:2]),
            "gate and up swapped everywhere": lambda model: swap_gate_and_up(model.model.layers),
            "zero points off by one": lambda model: shift_zero_points(model.model.layers),
        }
    print("| Checkpoint | Perplexity ratio | Top-1 | KL | Gate |\n|---|---|---|---|---|")
    for name, change in cases.items():
        model = copy.deepcopy(sound)
        change(model)
        scores = LocalModel(model, scratch, False, False).score(baseline.tokens, lambda done: None)
        quality = compare(baseline.scores, scores, baseline.tokens)
        verdict = "passes" if all(limit.passed for limit in check_limits(quality, build.spec.verify)) else "fails"
        figures = f"{quality.perplexity_ratio:.4g} | {quality.top1_agreement:.0%} | {quality.kl_divergence:.3g}"
        print(f"| {name} | {figures} | {verdict} |", flush=True)
    print(f"\nExact KL as built: {exact_kl(original, sound, baseline.tokens):.3g}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as built, tempfile.TemporaryDirectory() as plain:
        main(Path(sys.argv[1]), Path(sys.argv[2] if len(sys.argv) > 2 else built), Path(plain))
