"""The points at which a benchmark measures."""

from dataclasses import dataclass

from app.core.spec.proof import Benchmark, WorkloadName

# Random prompts are decoded and tokenized again on their way to the server, which can lengthen them a little.
_PROMPT_SLACK = 8
# Each workload prompt is shorter than this in bytes, and so in any tokenizer's tokens.
WORKLOAD_PROMPT_LIMIT = 192

_WORKLOADS: dict[WorkloadName, tuple[int, tuple[str, ...]]] = {
    "short": (
        64,
        (
            "Explain in two sentences what a hash table is.",
            "Give me three names for a bakery by the sea.",
            "Why is the sky red at sunset? Be brief.",
        ),
    ),
    "code": (
        256,
        (
            "Write a Python function that merges overlapping intervals, with type hints and tests.",
            "Implement an LRU cache in Rust, with get and put in constant time.",
            "In SQL, find each customer's three largest orders of the past year, and explain the query.",
        ),
    ),
    "long": (
        512,
        (
            "Write a detailed guide to running PostgreSQL in production: backups, replication and upgrades.",
            "Tell the history of the printing press, from its invention to the daily newspaper.",
            "Compare TCP and QUIC in depth, covering handshakes, loss recovery and congestion control.",
        ),
    ),
    "reasoning": (
        256,
        (
            "A tank fills in 6 hours and drains in 9. With both valves open, when is it full? Think step by step.",
            "Prove that the square of an odd number leaves remainder 1 when divided by 8.",
            "Five people shake hands once with each other, but two refuse to meet. Count the handshakes, with reasons.",
        ),
    ),
}


@dataclass(frozen=True)
class Point:
    """A step of the concurrency sweep, with random prompts of `input_tokens`, or a named workload with its own."""

    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int
    workload: WorkloadName | None = None
    prompts: tuple[str, ...] = ()

    def describe(self) -> str:
        return f"the {self.workload} workload" if self.workload else f"{self.concurrency} x {self.output_tokens} tokens"


def points_of(benchmark: Benchmark) -> list[Point]:
    points = [
        Point(concurrency, concurrency * benchmark.rounds, benchmark.input_tokens, output_tokens)
        for output_tokens in sorted(set(benchmark.output_tokens))
        for concurrency in sorted(set(benchmark.concurrency))
    ]
    for name in dict.fromkeys(benchmark.workloads):
        output_tokens, prompts = _WORKLOADS[name]
        points.append(
            Point(1, max(len(prompts), benchmark.rounds), WORKLOAD_PROMPT_LIMIT, output_tokens, name, prompts)
        )
    return points


def benchmark_context(benchmark: Benchmark) -> int:
    """The context that the longest request needs."""
    return max(point.input_tokens + point.output_tokens for point in points_of(benchmark)) + _PROMPT_SLACK
