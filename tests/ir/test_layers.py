"""The graph works without the operators, and finds them when it needs one."""

import subprocess
import sys

SCRIPT = """
import sys
from glassine import ir
from glassine.dtypes import f32

assert "glassine.ops" not in sys.modules
graph = ir.trace(lambda x, w: -(x @ w + 1.0), x=f32[2, 3], w=f32[3, 4])
print(*(node.op for node in graph))
"""


def test_arithmetic_on_values_needs_no_import_of_the_operators():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["Input", "Input", "MatMul", "Constant", "Add", "Neg"]
