"""The processor time that the costliest allowed `modules.ignore` patterns take in a plan.

python -m benchmarks.pattern_cost MODEL_FOLDER
"""

import random
import sys
import time
from pathlib import Path

from app.core.model.anatomy import dissect
from app.core.model.folder import read_folder
from app.core.model.selection import PATTERN_SECONDS, select_modules
from app.core.spec.recipe import Modules

chance = random.Random(0)


def letters() -> str:
    return "".join(chance.sample("0123456789aelmoprstx_", 6))


CASES = {
    "honest": lambda n: rf"re:.*layers\.{n % 48}\.mlp\.experts\.\d+\.(gate|up)_proj$",
    "nested stars": lambda n: f"re:{'(.*)*' * 50}{n}",
    "long globs": lambda n: f"*{n % 10}{'?' * chance.randint(3, 20)}*{n // 10}*{'?*' * 20}z",
    "large programs": lambda n: f"re:[!-~]{{0,999}}[!-~]{{0,400}}{n}",
    "Unicode classes": lambda n: rf"re:\pL{{{400 + n}}}",
    "many states": lambda _: f"re:.*[{letters()}].{{{chance.randint(5, 30)}}}[{letters()}].*",
    "many branches": lambda _: "re:" + "|".join(f"[!-~]*{chance.randint(0, 9)}[!-~]{{0,35}}z" for _ in range(12)),
}

if __name__ == "__main__":
    source = dissect(read_folder(Path(sys.argv[1])))
    print(f"{len(select_modules(source, Modules()).quantized):,} modules")
    for name, pattern in CASES.items():
        modules, started = Modules(ignore=[pattern(n) for n in range(64)]), time.thread_time()
        codes = {problem.code for problem in select_modules(source, modules, PATTERN_SECONDS).problems}
        print(f"{name}: {time.thread_time() - started:.2f} s, {', '.join(sorted(codes)) or 'accepted'}")
