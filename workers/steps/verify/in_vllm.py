"""The verify step on a worker with vLLM. One boot serves all but the comparisons."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import app
from app.core.errors import Problem, QuantkilnError
from app.core.model.folder import read_folder
from app.core.proof.benchmark import BenchmarkReport, Subject, conclude
from app.core.proof.kernels import WEIGHTS_ONLY, arithmetic_verified
from app.core.proof.verification import Runtime
from app.core.proof.vllm_log import (
    EXPERT_INPUT_SCALES_MISSING,
    ONLY_OPTIONAL_WEIGHTS_MISSING,
    PARSER_UNAVAILABLE,
    read_facts,
)
from app.core.serving import build_serve_command
from app.core.spec.proof import Layout
from app.core.workloads import points_of
from workers.steps.context import StepContext
from workers.steps.evaluate import check_can_evaluate, run_evaluation
from workers.steps.verify import benchmark
from workers.steps.verify.adapt import SERVED_NAME, Concessions, context_here, layout_here
from workers.steps.verify.client import VllmClient
from workers.steps.verify.evidence import Baseline
from workers.steps.verify.gate import run_gate
from workers.steps.verify.server import Server, serving

_TRACKED_APART = (
    "Weight tracking missed only tensors that are optional or aliases, so vLLM was started again without it."
)
_WEIGHTS_ONLY = "Quantized activations were not tested where a kernel kept them in 16 bits. They cost more quality."


class VllmSession:
    def __init__(self, context: StepContext) -> None:
        self.context = context
        self.spec = context.spec
        self.gpus = context.request.gpus
        self.layout = layout_here(context.request)
        self.concessions = Concessions()
        self.benchmark: BenchmarkReport | None = None

    def run(self, baseline: Baseline | None) -> None:
        context, spec = self.context, self.spec
        if spec.evaluate:
            check_can_evaluate(spec.evaluate)
        if self.layout != spec.serve.layout:
            context.warn(f"This worker lacks the GPUs for {spec.serve.describe()}, and tests {self.layout.describe()}.")
        with self._serve_checkpoint() as server:
            if spec.verify and baseline:
                length = context_here(context.request, self.layout)
                client, without_parsers = VllmClient(server.http), self.concessions.without_parsers
                run_gate(context, spec.verify, baseline, client, self._runtime(server), length, without_parsers)
            if spec.benchmark:
                gpu = self.gpus[0].name if self.gpus else None
                self.benchmark = BenchmarkReport(
                    engine="vllm", engine_version=server.version, tool=benchmark.TOOL, gpu=gpu
                )
                self._benchmark(server, "quantized")
            if spec.evaluate:
                self._evaluate(server, "quantized")
        if spec.needs_original:
            self._compare_original()
        for layout in dict.fromkeys([spec.serve.layout, *spec.benchmark.layouts] if spec.benchmark else ()):
            if layout != self.layout:
                self._compare_layout(layout)

    @contextmanager
    def _serve_checkpoint(self) -> Iterator[Server]:
        context, server = self.context, None
        with ExitStack() as stack:
            while server is None:
                context.progress("Starting vLLM")
                try:
                    boot = serving(context, context.workspace.checkpoint, self.layout, self.concessions)
                    server = stack.enter_context(boot)
                except QuantkilnError as error:
                    if not self._concede(error.problem):
                        raise
            yield server

    def _concede(self, problem: Problem) -> bool:
        """Give up what kept vLLM from starting, if that is no fault of the checkpoint or the spec."""
        serve, concessions = self.spec.serve, self.concessions
        # A parser that the spec names must work. One that was merely the family's may be left untested.
        named = {serve.tool_call_parser, serve.reasoning_parser} - {"auto", None}
        if problem.code == PARSER_UNAVAILABLE and not named and not concessions.without_parsers:
            concessions.without_parsers = problem.message
            self.context.warn(f"Verifying without parsers. {problem.message}")
            return True
        harmless = {ONLY_OPTIONAL_WEIGHTS_MISSING}
        if problem.code == EXPERT_INPUT_SCALES_MISSING and not self._has_expert_input_scales():
            harmless.add(EXPERT_INPUT_SCALES_MISSING)
        if problem.code in harmless and not concessions.without_weight_tracking:
            concessions.without_weight_tracking = True
            self.context.warn(_TRACKED_APART)
            return True
        return False

    def _has_expert_input_scales(self) -> bool:
        names = read_folder(self.context.workspace.checkpoint).tensors
        return any(".experts." in name and name.endswith(".input_global_scale") for name in names)

    @contextmanager
    def _serve_comparison(self, subject: Subject, layout: Layout) -> Iterator[Server | None]:
        """None when it does not start. That says nothing against the checkpoint: the original may just not fit."""
        workspace = self.context.workspace
        model, label = (workspace.source, "The original") if subject == "original" else (workspace.checkpoint, "")
        self.context.progress(f"Starting vLLM: {subject}, {layout.describe()}")
        with ExitStack() as stack:
            try:
                server = stack.enter_context(serving(self.context, model, layout, self.concessions))
            except QuantkilnError as error:
                server = None
                self._not_measured(f"{label or layout.describe().capitalize()} did not start. {error.problem.message}")
            yield server

    def _compare_original(self) -> None:
        with self._serve_comparison("original", self.layout) as server:
            if server and self.spec.benchmark and self.spec.benchmark.compare_original:
                self._benchmark(server, "original")
            if server and self.spec.evaluate and self.spec.evaluate.compare_original:
                self._evaluate(server, "original")

    def _compare_layout(self, layout: Layout) -> None:
        if layout.gpus > len(self.gpus):
            name = layout.describe().capitalize()
            self._not_measured(f"{name} needs {layout.gpus} GPUs, and the worker has {len(self.gpus)}.")
            return
        with self._serve_comparison("quantized", layout) as server:
            if server:
                self._benchmark(server, "quantized")

    def _benchmark(self, server: Server, subject: Subject) -> None:
        assert self.spec.benchmark is not None
        assert self.benchmark is not None
        points = points_of(self.spec.benchmark)
        for index, point in enumerate(points):
            self.context.progress(f"Benchmarking the {subject} model: {point.describe()}", index, len(points))
            row = benchmark.measure(self.context, server, point)
            row.subject, row.layout = subject, server.layout
            if self.gpus:
                row.tokens_per_second_per_gpu = round(row.tokens_per_second / server.layout.gpus, 1)
            self.benchmark.rows.append(row)
            self.context.report("benchmark", conclude(self.benchmark))

    def _evaluate(self, server: Server, subject: Subject) -> None:
        run_evaluation(self.context, server.base_url, server.api_key, SERVED_NAME, subject)

    def _not_measured(self, reason: str) -> None:
        self.context.warn(f"Not measured: {reason}")
        if self.benchmark:
            self.benchmark.not_measured.append(reason)
            self.context.report("benchmark", conclude(self.benchmark))

    def _runtime(self, server: Server) -> Runtime:
        facts, version = read_facts(server.process.lines), server.version
        published = build_serve_command(self.spec, self.context.plan, server.command.model)
        verified = arithmetic_verified(self.context.plan.assignment, facts.kernels)
        notes = {_WEIGHTS_ONLY: WEIGHTS_ONLY in verified, _TRACKED_APART: self.concessions.without_weight_tracking}
        return Runtime(
            engine="vllm",
            engine_version=version,
            gpu=self.gpus[0].name if self.gpus else None,
            gpu_count=server.layout.gpus if self.gpus else 0,
            dtype=facts.dtype,
            kernel=", ".join(dict.fromkeys(kernel.name for kernel in facts.kernels)) or None,
            verified=verified,
            versions={"vllm": version, "quantkiln": app.__version__},
            arguments=["serve", "CHECKPOINT", *server.command.arguments[2:]],
            differences=server.command.differences_from(published, server.adaptation.reasons),
            kv_cache_tokens=facts.kv_cache_tokens,
            kv_cache_dtype=facts.kv_cache_dtype,
            startup_seconds=server.startup_seconds,
            notes=[note for note, applies in notes.items() if applies],
        )
