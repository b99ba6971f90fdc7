"""Seeded property tests of the header parser and of the remapping of names."""

import json
import struct

import pytest
import safetensors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from app.core.dtypes import DTYPE_BYTES
from app.core.errors import QuantkilnError
from app.core.model.anatomy import Role, dissect
from app.core.model.files import ModelFiles, read_header
from app.core.model.headers import Tensor, encode_header
from app.core.model.naming import Namespace, Naming
from app.core.model.positions import position_of

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)
tensors = st.builds(Tensor, st.sampled_from(sorted(DTYPE_BYTES)), shapes, st.just("file"), st.just(0))
layouts = st.dictionaries(st.text(max_size=6), tensors, max_size=4)
oddities = st.sampled_from(
    [None, True, -1, 0, 1, 8, 1.0, 2**62, 2**63, 2**64, "", "F32", "f32", "01", [], {}, [0, 0], [0, 0, 0], [[1]], [1.0],
     [2**62, 2**62, 0], {"a": "b"}, {"a": 1}, float("nan"), "\ud800"]
)  # fmt: skip


def file_of(layout):
    return encode_header(layout.items()) + bytes(index % 251 for index in range(sum(t.nbytes for t in layout.values())))


def parsed(data):
    """The tensors, or None for a named refusal. Any other exception fails the test."""
    try:
        return read_header("file", len(data), lambda _, count: data[:count])
    except QuantkilnError as error:
        assert json.loads(error.problem.model_dump_json())["code"] == "corrupt_weights"  # noqa: PT017
        return None


def assert_loaders_agree(data):
    """Whatever is accepted here, the safetensors library reads as the same bytes."""
    if (ours := parsed(data)) is not None:
        theirs = {name: (t["dtype"], tuple(t["shape"]), t["data"]) for name, t in safetensors.deserialize(data)}
        assert theirs == {name: (t.dtype, t.shape, data[t.start : t.start + t.nbytes]) for name, t in ours.items()}


def with_header(data, header):
    return struct.pack("<Q", len(header)) + header + data[8 + struct.unpack("<Q", data[:8])[0] :]


@seeded
@given(layouts)
def test_a_written_header_reads_back(layout):
    found = parsed(file_of(layout))
    assert [(name, t.dtype, t.shape) for name, t in found.items()] == [(n, t.dtype, t.shape) for n, t in layout.items()]
    assert_loaders_agree(file_of(layout))


@seeded
@given(layouts, st.data())
def test_a_file_that_is_cut_short_or_too_long_is_refused(layout, data):
    whole = file_of(layout)
    assert parsed(whole[: data.draw(st.integers(0, len(whole) - 1))]) is None
    assert parsed(whole + data.draw(st.binary(min_size=1, max_size=9))) is None


@seeded
@given(layouts, st.data())
def test_damaged_bytes_are_refused_or_read_as_loaders_do(layout, data):
    damaged = bytearray(file_of(layout))
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.sampled_from(b'\0\xff 019-.e,:"\\[]{}'))
    assert_loaders_agree(bytes(damaged))


@settings(seeded, max_examples=300)
@given(layouts, st.sampled_from(["dtype", "shape", "data_offsets", "format", None]), oddities, st.data())
def test_an_odd_value_is_refused_or_read_as_loaders_do(layout, field, value, data):
    whole = file_of(layout)
    entries = json.loads(encode_header(layout.items())[8:])
    name = data.draw(st.sampled_from(sorted(entries)))
    entries[name] = entries[name] | {field: value} if field else value
    assert_loaders_agree(with_header(whole, json.dumps(entries).encode()))


@pytest.mark.parametrize(
    "header",
    [
        '{"\\ud800": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}',
        '{"\\ud800": 1}',
        '{"a": {"dtype": "U8", "dtype": "I8", "shape": [0], "data_offsets": [0, 0]}}',
        '{"a": {"dtype": "U8", "shape": [4611686018427387904, 4611686018427387904, 0], "data_offsets": [0, 0]}}',
        '{"a": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0], "more": NaN}}',
        '{"__metadata__": {"epoch": 1}}',
        '{"a": ' + "[" * 100_000,
        '{"a": ' + "1" * 5_000 + "}",
    ],
    ids=lambda header: header[:40],
)
def test_a_header_that_loaders_reject_is_refused(header):
    data = struct.pack("<Q", len(header)) + header.encode()
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    assert parsed(data) is None


PREFIXES = ["model.", "model.language_model.", "language_model.model.", "model.text_model.", "transformer.", ""]
EXPERT_BLOCKS = {
    "mlp.experts": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe.experts": ("w1", "w3", "w2"),
}
DENSE = [
    "self_attn.q_proj", "self_attn.o_proj", "linear_attn.in_proj_qkv", "mlp.gate_proj", "mlp.down_proj", "mlp.gate",
    "mlp.shared_expert.up_proj", "mlp.shared_experts.0.up_proj",
]  # fmt: skip
OUTSIDE = [
    "model.visual.blocks.0.attn.qkv", "vision_tower.encoder.layers.1.mlp.fc1", "model.connector.proj", "mtp.fc",
    "mtp.layers.0.self_attn.q_proj", "mtp.layers.0.mlp.experts.0.up_proj", "mtp.lm_head",
]  # fmt: skip


@st.composite
def models(draw):
    prefix = draw(st.sampled_from(PREFIXES))
    layers = draw(st.sets(st.sampled_from([0, 1, 10, 11, 100]), min_size=1))
    block = draw(st.sampled_from(sorted(EXPERT_BLOCKS)))
    experts = [
        f"{block}.{n}.{name}" for n in draw(st.sets(st.sampled_from([0, 1, 10]))) for name in EXPERT_BLOCKS[block]
    ]
    parts = [*draw(st.sets(st.sampled_from(DENSE), min_size=1)), *experts]
    names = [f"{prefix}layers.{layer}.{part}" for layer in layers for part in parts]
    names += [f"{prefix}embed_tokens", *draw(st.sets(st.sampled_from(OUTSIDE)))]
    names += draw(st.sampled_from([[], ["lm_head"], ["language_model.lm_head"], [f"{prefix}lm_head"]]))
    found = {f"{name}.weight": Tensor("BF16", (8, 8), "file", 0) for name in sorted(names)}
    return dissect(ModelFiles({"model_type": "qwen3_5", "text_config": {}}, found, {}))


def saved_names(source, namespace):
    naming = Naming(source, namespace)
    return {name: naming.rename(name, role) for name, role in source.roles.items() if naming.keeps(role)}


def saved_as(source, namespace):
    renamed = {saved: source.files.tensors[name] for name, saved in saved_names(source, namespace).items()}
    return dissect(ModelFiles(source.files.config, renamed, {}))


@seeded
@given(models(), st.sampled_from(Namespace))
def test_no_two_tensors_get_one_name_and_each_keeps_its_role(source, namespace):
    names, saved = saved_names(source, namespace), saved_as(source, namespace)
    assert len(set(names.values())) == len(names)
    assert {name: saved.roles[new] for name, new in names.items()} == {name: source.roles[name] for name in names}
    lost = {source.roles[name] for name in source.roles.keys() - names.keys()}
    assert lost <= ({Role.VISION, Role.MTP} if namespace is Namespace.TEXT else set())


@seeded
@given(models())
def test_names_land_where_the_contract_says(source):
    for namespace, prefix in ((Namespace.TEXT, "model."), (Namespace.WRAPPED, "model.language_model.")):
        for name, saved in saved_names(source, namespace).items():
            if source.roles[name] in (Role.VISION, Role.MTP):
                assert saved == name
            else:
                assert saved in (
                    "lm_head.weight",
                    f"{prefix}embed_tokens.weight",
                    prefix + name[name.find("layers.") :],
                )
    assert all(name == saved for name, saved in saved_names(source, Namespace.SOURCE).items())


@seeded
@given(models(), st.sampled_from(Namespace), st.sampled_from([Namespace.TEXT, Namespace.WRAPPED]))
def test_the_language_models_names_do_not_depend_on_the_way_there(source, first, last):
    def language(model):
        return {name for name, role in model.roles.items() if role not in (Role.VISION, Role.MTP)}

    assert language(saved_as(saved_as(source, first), last)) == language(saved_as(source, last))


@seeded
@given(models(), st.sampled_from(Namespace))
def test_a_projection_has_one_position_under_every_name(source, namespace):
    positions = []
    for linear in source.linears:
        position = position_of(linear.name)
        assert (position and position[0]) == linear.layer
        other_spelling = linear.name.replace("block_sparse_moe", "mlp").replace(".w1", ".gate_proj")
        assert position_of(Naming(source, namespace).rename(other_spelling, linear.role)) == position
        positions += [position] if position else []
    assert len(set(positions)) == len(positions)


@seeded
@given(st.lists(st.sampled_from(["layers", "experts", "mlp", "w1", "0", "01", "٣", "²", "9" * 5000, "", "\n", "mtp"])))
def test_no_name_breaks_the_remapping(parts):
    name = ".".join(parts) + ".weight"
    source = dissect(ModelFiles({}, {name: Tensor("BF16", (8, 8), "file", 0)}, {}))
    assert all(saved.endswith(".weight") for space in Namespace for saved in saved_names(source, space).values())
    if position := position_of(name):
        assert position[0] in {int(part) for part in parts[1:] if part.isdecimal() and len(part) < 9}
