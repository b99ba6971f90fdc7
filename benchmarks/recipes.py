"""Held-out perplexity of each GPTQ recipe, beside GPTQModel's on the same tokens.

python -m benchmarks.recipes MODEL CALIBRATION.txt HELD_OUT.txt [--backend gptqmodel]
"""

import argparse
import json
import math
import os
import tempfile
from pathlib import Path

from workers.steps.quantize.step import load_backend

RECIPES = {
    "stream": [
        {"qep": qep, "scale_search": search, "act_order": order}
        for qep in (False, True)
        for search, order in ((False, False), (True, False), (False, True), (True, True))
    ],
    "gptqmodel": [{}],
    "llmcompressor": [{}],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--backend", choices=RECIPES, default="stream")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries flood standard output.
    load_backend(options.backend)

    import torch
    import transformers

    from benchmarks.harness import build, prepare
    from workers.steps.verify.dequantize import dequantize

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)

    def windows(path: Path) -> torch.Tensor:
        ids = torch.tensor(tokenizer(path.read_text()).input_ids)
        return ids.unfold(0, options.length, options.length)[: options.samples]

    calibration, held_out = windows(options.calibration), windows(options.held_out).to(device)

    def report(**recipe: object) -> None:
        with torch.no_grad():
            loss = sum(model(ids[None], labels=ids[None]).loss.item() for ids in held_out) / len(held_out)
        row = {"model": Path(options.model).name, **recipe, "perplexity": round(math.exp(loss), 3)}
        print(json.dumps(row), file=results, flush=True)

    report(backend="original")
    for method in RECIPES[options.backend]:
        with tempfile.TemporaryDirectory() as folder:
            spec = {"model": options.model, "backend": options.backend, "method": method}
            context = prepare(spec, calibration.numpy(), Path(folder))
            seconds = build(context, batch_size=min(16, len(calibration)))
            (plain := Path(folder, "plain")).mkdir()
            dequantize(context.workspace.checkpoint, context.plan, plain)
            model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).to(device)
        report(backend=options.backend, **method, seconds=round(seconds, 1))
    os._exit(0)


if __name__ == "__main__":
    main()
