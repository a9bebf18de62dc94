import pytest
from support import assert_same_results

from benchmarks.growth import SHAPES, growth_table, measure


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_in_proportion_to_the_graph(shape):
    small, large = (measure(SHAPES[shape](nodes)) for nodes in (400, 4000))
    assert large["visits"] <= 11 * small["visits"] and large["edits"] <= 11 * small["edits"]
    assert large["nodes left"] < 0.31 * large["nodes"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_measured_graphs_keep_their_results(shape):
    measure(after := SHAPES[shape](100))
    assert_same_results(SHAPES[shape](100), after)


def test_the_table_reports_each_size_and_the_growth():
    text = growth_table([20, 200]).markdown()
    assert all(f"{shape}, {row}" in text for shape in SHAPES for row in (20, 200, "growth"))
