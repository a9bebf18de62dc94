"""Conditions, trip counts and counters of shape [1], as older exporters wrote them."""

import itertools

import numpy as np
import pytest
from ops.nn.harness import random
from ops.peer import check_model, parse


def setting(value, shape):
    return np.array([value] if shape else value)


@pytest.mark.parametrize(("trips", "go", "counter"), list(itertools.product(("", "[1]"), repeat=3)))
@pytest.mark.parametrize("constant", [False, True])
def test_a_loop_keeps_the_ranks_that_its_body_declares(trips, go, counter, constant):
    inputs = "" if constant else f", int64{trips} trips, bool{go} go"
    weights = f"<int64{trips} trips = {{3}}, bool{go} go = {{1}}>" if constant else ""
    row = "float[1,2]" if counter else "float[2]"
    model = parse(f"""
        g (float[5,2] x, float[1,2] start{inputs}) => (float[1,2] total, float[] rows, bool[] flags) {weights} {{
          total, rows, flags = Loop(trips, go, start) <body = step (int64{counter} i, bool{go} going, float[1,2] sum)
              => (bool{go} again, float[1,2] next, {row} row, bool{go} flag) {{
            row = Gather(x, i)
            next = Add(sum, row)
            again = Identity(going)
            flag = Not(going)
          }}>
        }}""")
    feed = {"x": random(5, 2), "start": random(1, 2)}
    given = [{}] if constant else [{"trips": setting(n, trips), "go": setting(True, go)} for n in (4, 1)]
    check_model(model, *(feed | more for more in given))


@pytest.mark.parametrize(
    ("outer", "counter", "going", "again"),
    [
        ("go", "[1]", "[1]", "[1]"),
        ("go", "[N]", "[?]", "[1]"),
        ("go", "[1]", "[1]", "[]"),
        ('""', "[1]", "[1]", "[1]"),
        ('""', "[1]", "", "[1]"),
    ],
)
def test_a_loop_stops_on_a_computed_condition_of_shape_one(outer, counter, going, again):
    model = parse(f"""
        g (bool[1] go, int64[1] last, float[2] start) => (float[2] total, int64[T,1] counts) <int64[1] most = {{9}}> {{
          total, counts = Loop(most, {outer}, start) <body = step (int64{counter} i, bool{going} going, float[2] x)
              => (bool{again} again, float[2] next, int64[1] count) {{
            next = Add(x, x)
            again = Less(i, last)
            count = Concat<axis = 0>(i)
          }}>
        }}""")
    check_model(model, *({"go": np.array([True]), "last": np.array([n]), "start": random(2)} for n in (0, 3, 20)))


@pytest.mark.parametrize("size", ["1", "N"])
def test_branches_and_loops_of_shape_one_nest_in_a_scan(size):
    model = parse(f"""
        g (bool[T,{size}] flags, int64[T,{size}] counts, float[1] start) => (float[1] end, float[T,1] all) {{
          end, all = Scan<num_scan_inputs = 2, body = each (float[1] x, bool[1] flag, int64[1] count)
              => (float[1] next, float[1] seen) {{
            grown = Loop(count, flag, x) <body = step (int64[1] i, bool[1] going, float[1] sum)
                => (bool[1] going, float[1] more) {{
              number = Cast<to = 1>(i)
              more = Add(sum, number)
            }}>
            next = If(flag) <then_branch = yes () => (float[1] a) {{ a = Neg(grown) }},
                             else_branch = no () => (float[1] b) {{ b = Abs(grown) }}>
            seen = Identity(next)
          }}>(start, flags, counts)
        }}""")
    feed = {"flags": np.array([[True], [False], [True]]), "counts": np.array([[3], [2], [4]]), "start": random(1)}
    check_model(model, feed)
