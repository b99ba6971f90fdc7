import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from app.core.card import render_card
from app.core.errors import Problem
from app.core.spec.files import decode_spec
from tests.scores import jobs

ERROR = Problem(code="quality_gate_failed", message="Perplexity is 9 times the original's.", hint="Use 8 bits.")


def parts(card):
    _, front_matter, body = card.split("---\n", 2)
    return yaml.safe_load(front_matter), body


def verdict(card):
    return parts(card)[1].strip().split("\n\n")[1]


def section(card, title):
    return card.partition(f"\n## {title}\n\n")[2].partition("\n\n## ")[0]


def test_front_matter_is_what_the_hub_reads():
    from huggingface_hub import ModelCard

    data = ModelCard(render_card(jobs.spec(), jobs.plan(), jobs.reports())).data.to_dict()
    assert (data["base_model"], data["base_model_relation"]) == ("org/Base-9B", "quantized")
    assert (data["license"], data["datasets"]) == ("apache-2.0", ["allenai/c4"])


def test_every_table_shows_what_was_measured():
    card = render_card(jobs.spec(), jobs.plan(), jobs.reports())
    assert verdict(card) == "> **Verified in vLLM 0.26.0** on H100 (W4A16): perplexity is 1.042 times the original's."
    expected = {
        "Model": ["6.00 GB (5.59 GiB), 33% of the original", "`model.layers.*`"],
        "Recipe": ["200 samples of 1,024 tokens from `allenai/c4`", "| `lm_head` | 1 | 1.0B | no | Logits. |", "`a.b`"],
        "Serving": [
            "vllm serve .",
            "| `--dtype float16` | Ampere. |",
            "2 x 12 GiB",
            "| `--max-model-len 8192` | The longest request.",
        ],
        "Quality": ["| 1.042 | at most 1.100 | passed |", "| Top-1 agreement | not measured |", "| image | skipped |"],
        "Speed": ["| 384 (saturated) | 32, 256 | 6.8 | 2,606 |", "| 74.0 | 1.50x |", "| code |", "| 130 | latency |"],
        "Coding": ["**Only a part of the tasks ran**", "| 10 of 164 | 80.0% (49.0% to 94.0%) | 90.0%", "| 1, 0 |"],
    }
    assert [text for title, texts in expected.items() for text in texts if text not in section(card, title)] == []


def test_with_no_reports_nothing_is_claimed():
    card = render_card(jobs.spec(verify=None), jobs.plan(license=None), {})
    assert verdict(card).startswith("> **NOT VERIFIED.**")
    assert [section(card, title) for title in ("Quality", "Speed", "Coding")] == ["Not measured."] * 3
    assert "This command has not been verified in vLLM." in card
    assert "states no licence" in card
    assert parts(card)[0]["license"] == "unknown"


@pytest.mark.parametrize(
    ("reports", "error", "said"),
    [
        (jobs.reports(passed=False), ERROR, "Do not serve it. Perplexity is 9 times"),
        (jobs.reports(passed=False), None, "Do not serve it."),
        (jobs.reports() | {"audit": {"passed": False, "findings": []}}, None, "Do not serve it."),
        (jobs.reports(), ERROR, "failed afterwards"),
        ({}, ERROR, "before this checkpoint was verified"),
    ],
)
def test_a_failure_stands_at_the_top(reports, error, said):
    card = render_card(jobs.spec(publish={"repo": "us/Ours"}), jobs.plan(), reports, error)
    assert verdict(card).startswith("> **FAILED.**")
    assert said in verdict(card)
    assert "quantkiln-failed" in parts(card)[0]["tags"]
    assert "us/Ours" not in card


def test_a_lesser_check_is_named_as_such():
    assert "not been run in vLLM" in verdict(render_card(jobs.spec(), jobs.plan(), jobs.reports(engine="transformers")))
    assert "(weights only)" in verdict(render_card(jobs.spec(), jobs.plan(), jobs.reports(verified="weights only")))


def test_the_spec_on_the_card_pins_the_build_and_keeps_private_fields_out():
    fields = {
        "calibration": {"dataset": "allenai/c4"},
        "benchmark": None,
        "evaluate": {},
        "serve": {"vllm_version": "0.30"},
    }
    card = render_card(jobs.spec(**fields, metadata={"ticket": "private"}), jobs.plan(), jobs.reports())
    pinned = {
        "revision": jobs.COMMIT, "method": {"group_size": 128}, "backend": "gptqmodel", "save_format": "native",
        "calibration": {"dataset": "allenai/c4", "config": "en", "split": "train"},
    }  # fmt: skip
    assert decode_spec(re.search(r"```yaml\n(.*)```", card, re.DOTALL)[1].encode()) == jobs.spec(**fields | pinned)
    assert "private" not in card


@pytest.mark.parametrize(
    ("folder", "base_model"),
    [("/cache/models--org--Base-9B/snapshots/0123", "org/Base-9B"), ("/models/my model (v2)", "my-model-v2")],
)
def test_a_folder_gets_a_base_model_that_the_hub_accepts(folder, base_model):
    assert parts(render_card(jobs.spec(), jobs.plan(id=folder, commit=None), {}))[0]["base_model"] == base_model


def card_with(outside):
    probes = [{"name": "generation", "status": "failed", "detail": outside}]
    reports = jobs.reports(probes=probes, kernel=outside, gpu=outside, notes=[outside])
    reports["calibration"] |= {"dataset": f"/{outside}", "config": outside}
    spec = jobs.spec(modules={"ignore": [outside]})
    plan = jobs.plan(id=f"/{outside}", license=f"?{outside}", dtype=outside)
    return render_card(spec, plan, reports, Problem(code="failed", message=outside, hint=outside))


def structure(card):
    fields, body = parts(card)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(body)
    inline = [
        child.type for token in tokens for child in token.children or () if child.type not in ("text", "code_inline")
    ]
    return list(fields), [token.type for token in tokens], inline


MARKUP = [
    "`",
    "```",
    "\n",
    "---",
    "|",
    "\\",
    "<b>",
    "[a](b)",
    "![a](b)",
    "*",
    "_",
    "# ",
    "1. ",
    "~~",
    " ",
    "a",
    "\u2028",
]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.sampled_from(MARKUP), max_size=12).map("".join))
def test_outside_text_cannot_change_the_cards_structure(outside):
    assert structure(card_with(f"{outside}a")) == structure(card_with("plain"))
