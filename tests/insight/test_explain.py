import pytest

import glassine
from glassine import insight, ops
from glassine.errors import OptionError
from glassine.rewrite import rule

MODEL = """g (float[1, 2, 4, 4] x, bool c, string[2] words) => (float[1, 2, 4, 4] y, string[n] distinct) <
    float[2, 2, 1, 1] w = {1.1, 2.2, 3.3, 4.4}, float[2, 1, 1] gain = {2, 3}
> {
    y = If(c) <
        then_branch = t () => (float[1, 2, 4, 4] a) { conv = Conv(x, w)  a = Mul(conv, gain) },
        else_branch = e () => (float[1, 2, 4, 4] b) { shared = Conv(x, w)  m = Mul(shared, gain)  b = Add(m, shared) }
    >
    distinct = Unique(words)
}"""


@pytest.fixture(scope="module")
def model(parse):
    return glassine.compile(parse(MODEL))


def test_a_node_in_a_branch_tells_its_rewrites_and_its_kernel(model):
    (story,) = insight.explain(model, "CONV").stories
    assert [edit.rule for edit in story.edits] == ["fold_into_weights"]
    (kernel,) = [kernel for kernel in story.kernels if kernel.operator != "Copy"]
    assert (kernel.step, kernel.operator, [node.name for node in kernel.nodes]) == ("CONV", "Conv", ["CONV", "A"])
    assert kernel.choice in str(story)


def test_a_near_miss_shows_at_both_nodes_that_it_would_have_joined(model):
    for story in insight.explain(model, ["SHARED", "M"]).stories:
        (miss,) = story.misses
        assert (miss.rule, miss.node.name) == ("fold_into_weights", "M")
        assert 'Conv "SHARED" is needed elsewhere' in miss.reason


def test_with_no_node_it_lists_near_misses_and_slow_steps(model):
    result = insight.explain(model)
    assert ([miss.node.name for miss in result.misses], [x.step for x in result.fallbacks]) == (["M"], ["DISTINCT"])


def test_it_says_why_a_rule_of_the_users_did_not_apply(parse):
    @rule(lambda x, limit: ops.Min(ops.Relu(x), limit))
    def as_clip(x, limit: float):
        return ops.Clip(x, 0.0, limit)

    text = "g (float[2] x, float top) => (float[2] y) { r = Relu(x)  y = Min(r, top) }"
    (miss,) = insight.explain(glassine.compile(parse(text), passes=iter([as_clip]))).misses
    assert miss.rule == "as_clip"
    assert '"limit" is not a constant' in miss.reason


def test_nodes_are_found_by_glob_and_by_output_and_a_misspelling_gets_a_suggestion(model):
    assert [story.fate.node.name for story in insight.explain(model, ["SH*", "conv"]).stories] == ["SHARED", "CONV"]
    with pytest.raises(OptionError, match='did you mean "SHARED"'):
        insight.explain(model, "SHRED")
