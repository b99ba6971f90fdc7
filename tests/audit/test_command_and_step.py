"""The two ways into the audit."""

import json

import pytest
from typer.testing import CliRunner

from app.cli.main import cli
from app.core.audit.findings import KINDS
from tests.audit.checkpoints import GROUP, bf16
from tests.support.steps import ROOT, Build
from workers.steps.catalog import AUDIT

DOWN = "model.layers.0.mlp.down_proj"


def run_command(case, *options):
    return CliRunner().invoke(cli, ["audit", str(case.saved), "--source", str(case.folder / "source"), *options])


def test_the_command_sums_up_a_sound_checkpoint(make_case):
    result = run_command(make_case())
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("Passed", "14 modules", "gptq, 4 bits, group 64"))


def test_the_command_prints_one_json_value_and_fails_on_an_error(make_case):
    case = make_case()
    case[f"{DOWN}.scales"][0, 0] = float("nan")
    result = run_command(case, "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, report["passed"]) == (1, False)
    assert {"code": "invalid_scale", "severity": "error", "tensors": [f"{DOWN}.scales"]}.items() <= report["findings"][
        0
    ].items()


def test_names_from_the_checkpoint_stay_text(make_case):
    case = make_case()
    case["[/red]\x1b[2J"] = bf16([1])
    result = run_command(case)
    assert (result.exit_code, "[/red]" in result.stdout, "\x1b" in result.stdout) == (1, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, True])
def test_the_step_gates_a_job_and_keeps_its_report(make_case, tmp_path, damaged):
    case = make_case()
    for model in (case.source, case.checkpoint):
        model.config.update(num_attention_heads=2, intermediate_size=256, vocab_size=320)
    case[f"{DOWN}.scales"] *= 1 + damaged
    workspace = case.saved.parent
    spec = {"model": str(workspace / "source"), "method": {"group_size": GROUP}, "backend": "gptqmodel"}
    build = Build.of(spec, workspace)
    build.reports["quantization"] = {
        "backend": "gptqmodel", "device": "cpu", "batch_size": 1, "peak_vram_bytes": None, "seconds": 1, "versions": {},
        "rounded_to_nearest": [DOWN],
    }  # fmt: skip

    result = build.try_step(AUDIT)

    assert (result.error and result.error.code) == ("audit_failed" if damaged else None)
    assert (result.reports["audit"]["passed"], result.reports["audit"]["rounded_to_nearest"]) == (not damaged, [DOWN])


def test_the_manual_lists_every_code():
    manual = (ROOT / "docs" / "audit.md").read_text()
    assert [code for code, kind in KINDS.items() if f"| `{code}` | {kind.severity} |" not in manual] == []
