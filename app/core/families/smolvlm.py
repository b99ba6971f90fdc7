"""SmolVLM and Idefics3: a Llama behind a vision tower. vLLM keeps their names as they are."""

from app.core.families.family import Family

FAMILIES = (
    Family(
        "SmolVLM",
        ("idefics3", "smolvlm"),
        backends=("llmcompressor",),
        text_architecture="LlamaForCausalLM",
        composite_names=(),
    ),
)
