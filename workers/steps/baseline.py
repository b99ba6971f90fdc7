"""Score the original before it is quantized: the verify pool may have neither the model nor the memory for it."""

from app.core.errors import QuantkilnError
from app.core.model.anatomy import Role, dissect
from app.core.model.folder import read_folder
from app.core.proof.behaviour import questions, topics_for
from workers.steps.context import StepContext, run_step
from workers.steps.verify.evidence import Baseline, held_out_tokens
from workers.steps.verify.loading import load_model
from workers.steps.verify.local_model import LocalModel
from workers.steps.verify.subject import observe

_GENERATION_SECONDS = 300


def baseline(context: StepContext) -> None:
    spec, plan, source = context.spec, context.plan, context.workspace.source
    context.progress("Loading the original")
    # With `wrapper_from`, the checkpoint can see though the original cannot.
    images = plan.output.has_vision and bool(dissect(read_folder(source)).tensors_of(Role.VISION))
    original = LocalModel(load_model(context, source, images), source, spec.trust_remote_code, images)

    tokens = held_out_tokens(context.workspace)
    context.progress("Scoring the original", 0, len(tokens))
    scores = original.score(
        tokens[:, : plan.source.context_length],
        lambda done: context.progress("Scoring the original", done, len(tokens)),
    )
    if not scores.finite:
        raise QuantkilnError(
            "original_not_finite",
            f"The original gives NaN or infinite log-probabilities in {original.model.dtype}, before any quantization.",
            "Check the source's weights, and the dtype in its config.json.",
            "model",
        )

    context.progress("Recording how the original answers")
    # Whatever this spec's parsers are: a later job may reuse the checkpoint with others.
    topics = topics_for(images, tools=True, reasoning=True) if original.chat_template else []
    original.limit_generation(_GENERATION_SECONDS)
    behaviour = observe(original, tokens, questions(plan, topics))
    behaviour.has_chat_template = bool(original.chat_template)
    behaviour.template_reads_clock = "strftime_now" in original.chat_template
    Baseline(tokens, scores, behaviour).save(context.workspace)


if __name__ == "__main__":
    run_step(baseline)
