import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.core.datasets import MAX_BYTES, MAX_ROW_CHARACTERS, Chat, DatasetFile, inspect_dataset, json_rows
from app.core.datasets.samples import as_row
from app.core.errors import QuantkilnError

TEXTS = [
    "The kiln is fired slowly, over two days.",
    "Glaze melts at 1,200 degrees; clay does not.",
    'She said "wait" at the café.',
    "A bowl cracked near its rim.\nIt was mended with gold.",
]
CHAT = Chat([{"role": "user", "content": "How hot, roughly?"}, {"role": "assistant", "content": "Very."}])
SHAREGPT = [{"from": "human", "value": "How hot, roughly?"}, {"from": "gpt", "value": "Very."}]


def table(header, rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CLEAN = {
    "a.jsonl": lines(*ROWS),
    "strings.jsonl": lines(*TEXTS),
    "a.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "a.csv": table(["id", "text"], enumerate(TEXTS)),
    "one.csv": table(["text"], zip(TEXTS)),
    "semicolons.csv": table(["id", "text"], enumerate(TEXTS), ";"),
    "a.tsv": table(["id", "text"], enumerate(TEXTS), "\t"),
    "unknown.csv": table(["id", "review", "stars"], [(n, text, "n/a") for n, text in enumerate(TEXTS)]),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-rows": lambda text: f"\n \n{text}\n\n".encode(),
    "capitals": lambda text: text.replace("text", "Text").encode(),
    "fenced": lambda text: f"```\n{text.rstrip()}\n```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_every_way_of_saving_gives_the_same_samples(write, name, saved):
    assert list(DatasetFile(write(name, SAVED[saved](CLEAN[name])))) == TEXTS


@pytest.mark.parametrize("misleading", ["data.txt", "data.json", "data.csv", "data.parquet", "data.gz", "data"])
@pytest.mark.parametrize("name", CLEAN)
def test_content_decides_the_format(write, name, misleading):
    assert list(DatasetFile(write(misleading, CLEAN[name]))) == TEXTS


@pytest.mark.parametrize("title", ["Kiln notes\n\n", "Export,2026\nBy the studio,\n,\n", "sep=,\n", "# notes\n"])
@pytest.mark.parametrize("name", ["a.csv", "one.csv", "semicolons.csv", "a.tsv", "unknown.csv"])
def test_titles_above_the_header_are_skipped(write, name, title):
    assert list(DatasetFile(write(name, title + CLEAN[name]))) == TEXTS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(write, pack):
    assert list(DatasetFile(write("a.csv", pack(parquet([*ROWS, {"id": 9, "text": None}]))))) == TEXTS


@pytest.mark.parametrize(
    "prose",
    [
        "First, text, then code.\nSecond, more, and more.\nThird, the, end.\nLast, of, all.",
        "[1] A footnote comes first.\n{braces} follow.",
        '"Wait," she said.\n    Indented, on purpose.',
        "Chapter one\nText\nIt begins.",
    ],
)
def test_prose_is_not_taken_for_a_table_or_json(write, prose):
    assert list(DatasetFile(write("a.txt", prose.replace("\n", "\r\n\r\n")))) == prose.split("\n")


@pytest.mark.parametrize("first", [("A nickname that runs on and on", "ok"), ("Good", "")])
def test_the_text_column_is_not_chosen_by_one_odd_row(write, first):
    rows = [first, *(("potter", text) for text in TEXTS)]
    assert list(DatasetFile(write("a.csv", table(["user", "message"], rows))))[-4:] == TEXTS


@pytest.mark.parametrize("header", [["prompt"], ["id", "review"]])
def test_a_title_is_not_taken_for_an_unusual_header(write, header):
    rows = [[number, text][-len(header) :] for number, text in enumerate(TEXTS)]
    assert list(DatasetFile(write("a.csv", "Customer reviews, March 2026\n" + table(header, rows)))) == TEXTS


def test_a_quoted_column_is_not_taken_for_json_strings(write):
    assert list(DatasetFile(write("a.csv", '"prompt"\n"Why?"\n"How?"\n'))) == ["Why?", "How?"]


def test_unquoted_tsv_keeps_its_quotes(write):
    assert list(DatasetFile(write("a.tsv", 'id\ttext\n1\t"Wait," she said.\n'))) == ['"Wait," she said.']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines({"messages": CHAT.messages, "text": "already rendered"})),
        ("a.jsonl", lines({"conversations": SHAREGPT})),
        ("a.jsonl", lines(CHAT.messages)),
        ("a.json", json.dumps([CHAT.messages])),
        ("a.jsonl", lines({"Question": "How hot, roughly?", "Answer": "Very."})),
        ("a.jsonl", lines({"instruction": "How hot, roughly?", "input": "", "output": "Very."})),
        ("a.jsonl", lines({"prompt": CHAT.messages[:1], "completion": CHAT.messages[1:]})),
        ("a.jsonl", lines({"prompt": "How hot, roughly?", "chosen": CHAT.messages})),
        ("a.jsonl", lines([m | {"content": [{"type": "image"}, {"text": m["content"]}]} for m in CHAT.messages])),
        ("a.csv", table(["PROMPT", " Response "], [["How hot, roughly?", "Very."]], ";")),
        ("a.csv", table(["messages"], [[json.dumps(CHAT.messages)]])),
        ("a.csv", table(["", "conversations"], [[0, repr(SHAREGPT)]])),
    ],
)
def test_shapes_of_chat(write, name, content):
    assert list(DatasetFile(write(name, content))) == [CHAT]


def test_system_prompt_and_context_are_kept(write):
    (chat,) = DatasetFile(write("a.jsonl", lines({"system": "S", "instruction": "I", "input": "C", "output": "O"})))
    said = [(message["role"], message["content"]) for message in chat.messages]
    assert said == [("system", "S"), ("user", "I\n\nC"), ("assistant", "O")]


def test_a_named_column_wins(write):
    path = write("a.jsonl", lines({"Notes": "mine", "text": "other"}))
    assert list(DatasetFile(path, "notes")) == ["mine"]


@pytest.mark.parametrize(
    ("name", "content", "code", "said"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "invalid_json", "Line 3"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut', "invalid_json", "Line 2"),
        ("a.jsonl", "{'text': 'a'}\n", "invalid_json", "Line 1"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "invalid_json", "two values"),
        ("a.json", '[{"text": "a"},\n', "invalid_json", "before its array is closed"),
        ("a.json", "[" * 100_000, "invalid_json", "nested"),
        ("a.jsonl", lines({"text": "a"}, {"txet": "b"}), "invalid_row", "Line 2"),
        ("a.jsonl", lines({"text": {"a": 1}}), "invalid_row", "Line 1"),
        ("a.jsonl", lines({"messages": [{"role": "narrator", "content": "a"}]}), "invalid_row", "narrator"),
        ("a.jsonl", lines({"left": TEXTS[0], "right": TEXTS[1]}), "ambiguous_column", "left, right"),
        ("a.jsonl", lines({"prompt": "Why?", "retort": TEXTS[1]}), "ambiguous_column", "prompt, retort"),
        ("a.txt", "Kiln notes\n" + lines({"text": "a"}, {"text": "b"}), "invalid_json", "Line 1"),
        ("a.csv", "id,text\n1,fine\n2,one, too many\n", "invalid_table", "Line 3"),
        ("a.csv", 'id,text\n1,"never closed\n2,fine\n', "invalid_table", "line 2"),
        ("a.csv", "text,Text\na,b\n", "invalid_table", "two columns"),
        ("a.csv", "1,It is hot.\n2,It is cold.\n3,It is late.\n", "missing_header", "Line 1"),
        ("a.csv", "id,text\n", "empty_dataset", "no text"),
        ("a.txt", "", "empty_dataset", "no text"),
        ("a.txt", b"fine\n" + "Печь".encode("cp1251"), "invalid_encoding", "line 2"),
        ("a.txt", "café\n".encode() + "café\n".encode("cp1252"), "invalid_encoding", "line 2"),
        ("a.csv", b"PK\x03\x04rest", "unsupported_dataset", "Excel"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "unsupported_dataset", "LFS"),
        ("a.gz", gzip.compress(b"some text\n" * 99)[:-9], "corrupt_dataset", "gzip"),
        ("a.parquet", b"PAR1 and no more", "corrupt_dataset", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_refusals_name_the_cause(write, name, content, code, said):
    with pytest.raises(QuantkilnError) as caught:
        inspect_dataset(write(name, content))
    assert caught.value.problem.code == code
    assert said in caught.value.problem.message


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "strings.jsonl"])
def test_an_unknown_column_is_refused(write, name):
    with pytest.raises(QuantkilnError) as caught:
        inspect_dataset(write(name, CLEAN[name]), "body")
    assert caught.value.problem.code == "unknown_column"


def test_a_guessed_encoding_is_reported(write):
    assert "Windows-1252" in inspect_dataset(write("a.txt", TEXTS[2].encode("cp1252"))).notes[0]


def test_repeats_add_rows_but_no_tokens(write):
    once, often = (inspect_dataset(write("a.jsonl", lines(*ROWS) * times)) for times in (1, 50))
    assert (once.format, once.kind, once.rows, once.characters) == ("jsonl", "text", 4, sum(map(len, TEXTS)))
    assert (often.rows, often.estimated_tokens) == (200, once.estimated_tokens)


@pytest.mark.slow
def test_a_gzip_bomb_is_refused_in_little_memory(write):
    path = write("a.txt.gz", gzip.compress(b"a\n" * 2**22) * (MAX_BYTES // 2**23 + 1))
    tracemalloc.start()
    with pytest.raises(QuantkilnError) as caught:
        inspect_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert caught.value.problem.code == "dataset_too_large"
    assert peak < 32 * 2**20


@pytest.mark.parametrize(("name", "start"), [("a.txt", "fine\n"), ("a.jsonl", '{"text": "a"}\n{"text": "')])
def test_an_endless_row_is_refused(write, name, start):
    with pytest.raises(QuantkilnError) as caught:
        inspect_dataset(write(name, start + "a" * (MAX_ROW_CHARACTERS + 1)))
    assert caught.value.problem.code == "row_too_large"
    assert "line 2" in caught.value.problem.message


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(max_size=400), min_size=2, max_size=12), st.integers(1, 300), st.booleans())
def test_json_rows_do_not_depend_on_where_reads_end(texts, chunk, as_array):
    rows = [{"text": text, "score": -1.5e-7, "seen": None} for text in texts]
    content = json.dumps(rows, indent=1) if as_array else lines(*rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
        assert [row for _, row in json_rows.read_json_rows(io.StringIO(content), None)] == rows


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(sorted(CLEAN)), st.integers(0, 200), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, at, removed, inserted):
    path, content = tmp_path_factory.getbasetemp() / name, CLEAN[name].encode()
    path.write_bytes(content[:at] + inserted + content[at + removed :])
    try:
        outcome = inspect_dataset(path).rows
    except QuantkilnError as error:
        outcome = error.problem.hint
    assert outcome


def test_the_command_prints_a_file_that_reads_back_the_same(write):
    from typer.testing import CliRunner

    from app.cli.main import cli

    path = write("a.jsonl", lines(*ROWS, {"conversations": SHAREGPT}))
    result = CliRunner().invoke(cli, ["datasets", "inspect", str(path)])
    assert result.exit_code == 0
    assert [json.loads(line) for line in result.stdout.splitlines()] == [as_row(sample) for sample in (*TEXTS, CHAT)]
    assert list(DatasetFile(write("again.jsonl", result.stdout))) == [*TEXTS, CHAT]
