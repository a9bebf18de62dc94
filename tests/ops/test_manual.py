"""The lists in docs/operators.md are those of the registry."""

import re
from pathlib import Path

import onnx

from glassine import ops
from glassine.ir.op import find, registered
from glassine.lower.choice import CANDIDATES, STEPLESS, by_operator
from glassine.lower.native import classical
from glassine.lower.rewrites.integer import integer_products

MANUAL = Path(__file__).parents[2] / "docs" / "operators.md"
BUILT_IN = [
    op
    for op in registered()
    if getattr(op.kernels.get("cpu"), "__module__", "").startswith("glassine.") or op in vars(ops).values()
]


def listed(row):
    """Return the names in the row of a table that begins with `row`."""
    (cell,) = re.findall(rf"^\| {re.escape(row)} \| (.*) \|$", MANUAL.read_text(encoding="utf-8"), re.MULTILINE)
    return sorted(cell.split(", "))


def always_in_numpy():
    rewritten = {op for rule in (*classical.RULES, *integer_products()) for op in rule.roots}
    native = {*by_operator(CANDIDATES), *STEPLESS, *rewritten, ops.Scan, ops.Shape, ops.Size}
    return sorted(op.name for op in BUILT_IN if op.domain != "glassine" and op not in native and op.decompose is None)


def of_onnx_runtime():
    return sorted(op.name for op in registered() if op.domain == "com.microsoft")


def test_the_operators_that_run_in_numpy():
    assert listed("NumPy") == always_in_numpy()


def test_the_operators_of_onnx_runtime():
    assert listed("`com.microsoft`") == of_onnx_runtime()


def test_only_gradient_is_missing_from_the_standard():
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.deprecated]
    assert [schema.name for schema in schemas if find(schema.name, schema.domain) is None] == ["Gradient"]
