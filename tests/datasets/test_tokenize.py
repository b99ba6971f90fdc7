import gzip
import hashlib
import json
import random
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from app.core.errors import QuantkilnError
from app.core.protocol import Workspace
from app.core.spec import parse_spec
from tests.support.hub_server import Repo, running_hub
from tests.support.steps import SMALL_JOB, Build
from tests.support.tiny_models import CHAT_TEMPLATE, tiny_model
from workers.steps.catalog import FETCH, TOKENIZE
from workers.steps.tokenize.step import tokenize

pytestmark = pytest.mark.slow

WORDS = ["the", "of", "a", "value", "class", "object", "name", "list", "function", "is", "in", "with", "and", "when"]


def sentence(number):
    """Its number shows where it ended up."""
    return f"#{number}# {' '.join(random.Random(number).choices(WORDS, k=16))}."


def chat(number, system=False):
    turns = [("system", "Be brief.")] * system + [("user", sentence(number)), ("assistant", f"Yes, {number}.")]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def run(model, tmp_path):
    """The step in this process: a child's start would cost more than the work."""
    import tokenizers

    def run(content=None, name="data.jsonl", verify=SMALL_JOB["verify"], **calibration):
        path = tmp_path / name if content else None
        if path:
            path.write_text(content)
        workspace, result = Workspace(tmp_path), SimpleNamespace(warnings=[])
        shutil.rmtree(workspace.evidence, ignore_errors=True)
        spec = {"model": "a/b", "calibration": {"samples": 16, "max_length": 128} | calibration, "verify": verify}
        context = SimpleNamespace(
            spec=parse_spec(spec),
            workspace=workspace,
            request=SimpleNamespace(dataset_file=path),
            progress=lambda *_: None,
            warn=result.warnings.append,
            report=lambda _, report: setattr(result, "report", report),
        )
        tokenize(context)
        tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        result.tokens = np.load(workspace.calibration_tokens)
        result.text = tokenizer.decode(result.tokens.ravel().tolist(), skip_special_tokens=False)
        if workspace.held_out_tokens.exists():
            result.held_out = np.load(workspace.held_out_tokens)
            result.held_out_text = tokenizer.decode(result.held_out.ravel().tolist(), skip_special_tokens=False)
        return result

    return run


def numbers_in(text):
    return set(re.findall(r"#(\d+)#", text))


def test_builtin_fills_both_files_with_no_padding(run):
    result = run()
    assert (result.tokens.shape, result.held_out.shape) == ((16, 128), (4, 64))
    assert result.tokens.dtype == result.held_out.dtype == np.int32
    assert "<|endoftext|>" not in result.text
    assert result.report.sha256 == hashlib.sha256(result.tokens.tobytes()).hexdigest()
    assert (result.report.tokens, result.report.kind, result.warnings) == (2048, "text", [])


def test_held_out_text_moves_with_nothing_and_calibration_only_with_the_seed(run):
    rows = [{"text": sentence(number)} for number in range(2000)]
    first = run(jsonl(rows))
    others = [run(jsonl(rows), samples=64, max_length=256), run(jsonl(rows), seed=1), run(jsonl(rows[::-1]))]
    assert {other.report.held_out_sha256 for other in others} == {first.report.held_out_sha256}
    assert others[1].report.sha256 != first.report.sha256
    unverified = run(jsonl(rows), verify=None)
    assert others[2].report.sha256 == unverified.report.sha256 == first.report.sha256
    assert not hasattr(unverified, "held_out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("repeats.jsonl", jsonl({"text": sentence(number % 300)} for number in range(1500))),
        ("recased.jsonl", jsonl({"text": case(sentence(n))} for case in (str, str.upper) for n in range(300))),
        ("overlapping.jsonl", jsonl({"text": f"{sentence(n)} {sentence(n + 1)}"} for n in range(300))),
        ("repeats.txt", "\n".join(sentence(number % 601) for number in range(3000))),
        ("one-document.jsonl", jsonl([{"text": " ".join(map(sentence, range(900)))}])),
        ("chats.jsonl", jsonl(chat(number % 300, system=number >= 300) for number in range(600))),
    ],
    ids=lambda value: value[:18],
)
def test_held_out_text_is_never_calibrated_on(run, name, content):
    result = run(content, name, samples=4096)
    assert numbers_in(result.held_out_text)
    assert len(numbers_in(result.text)) > 200
    assert not numbers_in(result.held_out_text) & numbers_in(result.text)
    assert result.warnings == [f"The text fills only {result.report.samples} of 4,096 calibration samples."]


def test_a_preamble_in_every_row_is_not_taken_for_overlap(run):
    preamble = "Below is an instruction that describes a task, which is to be completed.\n"
    assert len(run(jsonl({"text": preamble + sentence(n)} for n in range(300))).tokens) == 16


@pytest.mark.parametrize("verify", [None, SMALL_JOB["verify"]])
def test_too_little_text_is_refused(run, verify):
    with pytest.raises(QuantkilnError) as caught:
        run(jsonl([{"text": sentence(1)}] * 5000), verify=verify)
    assert caught.value.problem.code == "too_little_text"


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json"])
def test_chats_take_the_models_template_wherever_it_is_kept(run, model, file):
    (model / "chat_template.jinja").unlink()
    (model / file).write_text(json.dumps({"chat_template": CHAT_TEMPLATE}) if file.endswith("json") else CHAT_TEMPLATE)
    result = run(jsonl(map(chat, range(200))))
    assert re.match(r"<\|im_start\|>user\n#(\d+)# .*<\|im_end\|>\n<\|im_start\|>assistant\nYes, \1\.", result.text)
    assert result.report.kind == "chat"


def test_chats_without_a_template_are_refused(run, model):
    (model / "chat_template.jinja").unlink()
    with pytest.raises(QuantkilnError) as caught:
        run(jsonl(map(chat, range(200))))
    assert caught.value.problem.code == "no_chat_template"


def test_a_template_that_wants_parts_gets_them(run, model):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    assert numbers_in(run(jsonl(map(chat, range(200)))).text)


def test_a_refused_system_message_is_folded_with_a_warning(run, model):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    (model / "chat_template.jinja").write_text(refusal + CHAT_TEMPLATE)
    result = run(jsonl(chat(number, system=True) for number in range(200)))
    assert result.text.startswith("<|im_start|>user\nBe brief.\n\n#")
    assert "system message" in result.warnings[0]


@pytest.mark.parametrize("row", [chat, lambda number: {"text": sentence(number)}], ids=["chats", "texts"])
def test_every_row_starts_with_one_bos(run, model, row):
    import tokenizers

    bos, tokenizer = "<|endoftext|>", tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer.save(str(model / "tokenizer.json"))
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"bos_token": bos}))
    (model / "chat_template.jinja").write_text("{{ bos_token }}" + CHAT_TEMPLATE)
    result = run(jsonl(map(row, range(400))))
    for is_bos in (result.tokens == 0, result.held_out == 0):
        assert is_bos[:, 0].all()
        assert not (is_bos[:, 1:] & is_bos[:, :-1]).any()


def test_a_model_with_no_tokenizer_is_refused(run, model):
    for path in model.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(QuantkilnError) as caught:
        run()
    assert caught.value.problem.code == "invalid_tokenizer"


def test_a_field_that_does_not_apply_is_refused(run):
    with pytest.raises(QuantkilnError, match=r"calibration\.split"):
        run(split="train")


def card(**files_by_config):
    configs = [{"config_name": name, "data_files": files} for name, files in files_by_config.items()]
    return f"---\n{json.dumps({'configs': configs})}\n---\n".encode()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        for name, value in hub.environment(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        yield hub


def stream(tmp_path, **calibration):
    spec = SMALL_JOB | {"model": str(tiny_model("llama")), "calibration": SMALL_JOB["calibration"] | calibration}
    return Build.of(spec, tmp_path / "job").run(FETCH).try_step(TOKENIZE)


def test_c4_is_streamed_and_not_downloaded(hub, tmp_path):
    filler = " ".join(map(sentence, range(80)))
    first = jsonl({"text": f"Page {n}. {filler.replace('#', f'#{n}')}"[:8000], "url": "u"} for n in range(2600))
    shards = {f"en/c4-train.0000{n}-of-01024.json.gz": gzip.compress(first.encode(), 1) for n in (0, 1)}
    splits = [{"split": "train", "path": "en/c4-train.*.json.gz"}]
    hub.repos["allenai/c4"] = repo = Repo(shards | {"README.md": card(realnewslike=splits, en=splits)})
    result = stream(tmp_path, dataset="allenai/c4")
    assert result.error is None
    report = result.reports["calibration"]
    assert (report["config"], report["split"], report["commit"], report["samples"]) == ("en", "train", repo.sha, 8)
    assert hub.downloaded == {"README.md", "en/c4-train.00000-of-01024.json.gz"}


def test_neuralmagic_calibration_gives_its_chats(hub, tmp_path):
    from tests.datasets.test_files import parquet

    rows = parquet([chat(number) | {"text": "plain", "source": "s"} for number in range(300)])
    files = {name: [{"split": "train", "path": f"{name}/train-*"}] for name in ("LLM", "VLM")}
    hub.repos["neuralmagic/calibration"] = Repo({"LLM/train-00000-of-00001.parquet": rows, "README.md": card(**files)})
    result = stream(tmp_path, dataset="neuralmagic/calibration")
    assert result.error is None
    assert (result.reports["calibration"]["config"], result.reports["calibration"]["kind"]) == ("LLM", "chat")


@pytest.mark.parametrize(
    ("calibration", "code", "hint"),
    [
        ({"dataset": "org/none"}, "dataset_not_found", "spelling"),
        ({"dataset": "org/two"}, "unknown_dataset_config", "first, second"),
        ({"dataset": "org/two", "config": "first", "split": "dev"}, "unknown_dataset_split", "train"),
    ],
)
def test_hub_mistakes_name_the_choices(hub, tmp_path, calibration, code, hint):
    hub.repos["org/two"] = Repo({"a.jsonl": b'{"text": "a"}\n', "README.md": card(first="a.jsonl", second="a.jsonl")})
    error = stream(tmp_path, **calibration).error
    assert error.code == code
    assert hint in error.hint
