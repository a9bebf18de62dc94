"""Files of version 1 must open in every later release. Do not edit this or the sample to make a change pass."""

import importlib
import inspect
import lzma

import pytest
from built_models import SAMPLES, assert_classifies, feed

import glassine
import glassine.ort
from glassine import insight
from glassine.built.records import KINDS
from glassine.cache.image import import_operator
from glassine.jit import cpu, pool, targets
from glassine.jit.system import FAILURE_WORDS
from glassine.jit.tensor import ALIGNMENT
from glassine.runtime.instructions import FINISHED, LOG_ENTRIES, NEVER, Described, Fixed, Frame

FIELDS = {
    "symbol": "name tag",
    "operation": "operation arguments low high",
    "polynomial": "terms",
    "tensor type": "dtype known_shape",
    "sequence type": "element",
    "optional type": "element",
    "map type": "key element",
    "guard": "left relation right problem shown assumed where operands",
    "origin": "index name op",
    "view": "base dtype shape strides offset",
    "address": "slot offset written",
    "launch": "name code arguments iterations cost scratch failures",
    "bid": "candidate format cycles reason",
    "decision": "winner kernel precision notes losers units",
    "slot": "type constant view origins",
    "native step": "name inputs outputs origins after operator detail decision flops launches "
    "temporaries in_place binds updates",
    "numpy step": "name inputs outputs origins after operator detail decision flops function",
    "if step": "name inputs outputs origins after operator detail decision flops then otherwise",
    "loop step": "name inputs outputs origins after operator detail decision flops body carried",
    "plan": "steps inputs outputs slots guards executor views",
    "call": "operator attributes inputs outputs name origins",
    "value": "name type",
    "region": "name nodes inputs outputs captures",
    "region node": "call inputs after",
    "filled slot": "name sizes",
    "compute": "step results predicted_bytes before after",
    "member": "entry waits dying",
    "stretch": "members",
    "grow": "arena size keep",
    "edge": "step starts",
    "poll": "",
    "launch failure": "register indirect",
    "guard failure": "guard known",
    "size mismatch": "where problem shown",
    "program": "plan instructions requests registers pointers codes launches steps flags slots inputs symbols "
    "addresses constants homes exclusive borrowed arenas transient interpreter worker",
}
OWN_OPERATORS = {
    "After": "",
    "Positions": "keys required",
    "Words": "words",
    "Widened": "value to",
    "Kept": "",
    "FromBits": "dtype",
    "ToBits": "dtype demanded",
    "ByteMatMul": "",
    "ByteConv": "group auto_pad dilations pads strides",
    "ExpandedConv": "activation group auto_pad dilations pads strides",
    "RoundToBytes": "zero to",
    "QuantizeRows": "factor least",
    "AttendInPlace": "settings",
    "RoundToBfloat16": "",
    "Bfloat16MatMul": "",
    "Bfloat16Conv": "group auto_pad dilations pads strides",
    "Votes": "trees packed aggregate base to",
    "Scores": "transform pair",
    "Couple": "classes",
    "SquaredDistances": "vectors",
    "FusedAttention": "scale zero_dead_rows",
}


@pytest.mark.skipif((cpu.architecture(), cpu.SYSTEM) != ("x86_64", "linux"), reason="the sample has no code for this")
def test_a_file_of_version_1_runs(tmp_path):
    (path := tmp_path / "m.glassine").write_bytes(lzma.decompress((SAMPLES / "version-1.glassine.xz").read_bytes()))
    model = glassine.compile(path, threads=2)
    assert_classifies(model, rows=50_000)  # enough to be shared with the pool's workers
    assert_classifies(model, others=1)
    assert insight.profile(model, feed(), runs=1).accounted == 1
    assert glassine.ort.InferenceSession(path).get_modelmeta().custom_metadata_map == {"labels": "a,b"}


def test_the_words_that_stored_code_shares_with_python_stay_where_they_are():
    registers = "EPOCH CANCELLED DEADLINE WATCHED THREADS SCRATCH SCRATCH_CAPACITY STRIDE POOL DISPATCH CLOCK CLOCK_ID"
    frame = "REGISTERS INSTRUCTIONS THREADS LANE BUDGET PERIOD DUE LOG LOGGED SECONDS NANOSECONDS"
    assert [word.name for word in Fixed] == [*registers.split(), "YIELD"]
    assert [word.name for word in Frame][:11] == frame.split()
    assert (Described.FAILURE, FAILURE_WORDS, FINISHED, NEVER, LOG_ENTRIES, ALIGNMENT) == (3, 5, -1, 1 << 62, 4096, 64)
    assert (pool._BUSY, pool._ACQUIRE, pool._RELEASE, pool._PENDING, pool._STATES) == (0, 1, 2, 32, 48)
    assert (*range(16, 22),) == (pool._CODE, pool._BLOCK, pool._ITERATIONS, pool._TASKS, pool._SCRATCH, pool._STRIDE)
    assert (*range(5),) == (pool._SHARE, pool._ASLEEP, pool._LOCK, pool._POOL, pool._INDEX)
    assert (pool._LINE, pool._FIELD) == (16, 20)


def test_targets_keep_their_names():
    names = "amx zen5 zen4 avx512vnni avx512 avxvnni zen3 avx2 sse2 i8mm dotprod neon"
    assert " ".join(targets.named(name).name for name in names.split()) == names


def test_kinds_of_record_keep_the_order_of_their_fields():
    assert {name: KINDS[name].fields[: len(fields)] for name, fields in FIELDS.items()} == FIELDS


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_stores_every_field_that_has_no_default(name):
    module, _, attribute = KINDS[name].home.partition(":")
    made = getattr(importlib.import_module(f"glassine.{module}"), attribute)
    inspect.signature(made).bind(**dict.fromkeys(KINDS[name].fields.split()))


def test_our_own_operators_that_numpy_steps_may_name_keep_their_attributes():
    for name, attributes in OWN_OPERATORS.items():
        schema = import_operator(name, "glassine").schema
        assert set(schema.required) <= set(attributes.split()) <= {*schema.required, *schema.defaults}, name
