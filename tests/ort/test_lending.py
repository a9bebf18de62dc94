"""Bound buffers are written directly, and caches that only pass through OrtValues are appended to in place."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from native import assert_close, weights

import glassine.ort

DECODER = """g (float[b,2,s,8] x, float[b,2,8,n] past_key, float[b,2,n,8] past_value, float[n,b,3] past_steps)
    => (float[b,2,s,8] y, float[b,2,8,?] key, float[b,2,?,8] value, float[?,b,3] steps) {
        k = Transpose<perm=[0,1,3,2]>(x)  v = Neg(x)
        key = Concat<axis=-1>(past_key, k)  value = Concat<axis=2>(past_value, v)
        scores = MatMul(x, key)  p = Softmax(scores)  y = MatMul(p, value)
        w = Constant<value=float[8,3] {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7,8,9,1,2,3,4,5,6}>()
        t = Transpose<perm=[2,0,1,3]>(x)  m = ReduceMax<axes=[2], keepdims=0>(t)  step = MatMul(m, w)
        steps = Concat<axis=0>(past_steps, step) }"""
CACHES = "key", "value", "steps"


def past(length):
    shapes = (2, 2, 8, length), (2, 2, length, 8), (length, 2, 3)
    return {f"past_{name}": weights(*shape, seed=1) for name, shape in zip(CACHES, shapes)}


def tokens(count, seed=0):
    return {"x": weights(2, 2, count, 8, seed=seed)}


def carried(outputs):
    return {f"past_{name}": value for name, value in zip(CACHES, outputs[1:])}


def values(ort, arrays):
    return {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}


def bound_run(session, feed):
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, value)
    for name in ("y", *CACHES):
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.get_outputs()


def generate(ort, session, counts, run=lambda session, feed: session.run_with_ort_values(None, feed)):
    """Return the values of each run, and beside them the arrays that plain runs give."""
    state, plain, history = values(ort, past(0)), past(0), []
    for seed, count in enumerate(counts):
        found = run(session, values(ort, tokens(count, seed)) | state)
        expected = session.run(None, tokens(count, seed) | plain)
        state, plain = carried(found), carried(expected)
        history.append((found, expected))
    return history


@pytest.mark.parametrize("run", [bound_run, lambda session, feed: session.run_with_ort_values(None, feed)])
def test_every_cache_that_a_caller_kept_holds_what_it_was_given(ort, serialize, run):
    history = generate(ort, ort.InferenceSession(serialize(DECODER)), (3, 1, 1, 59, 1, 1, 200, 1, 1), run)
    for found, expected in history:
        assert [value.shape() for value in found] == [list(array.shape) for array in expected]
        for value, array in zip(found, expected):
            assert_close(value.numpy(), array)
            assert value.numpy().flags.c_contiguous


def test_unseen_caches_share_one_buffer(serialize):
    history = generate(glassine.ort, glassine.ort.InferenceSession(serialize(DECODER)), (3, 1, 0, 2))
    for index in (1, 2, 3):
        assert len({found[index]._held.contents.ctypes.data for found, _ in history[1:]}) == 1


def test_writing_to_a_cache_changes_later_runs_from_it_and_nothing_else(ort, serialize):
    session = ort.InferenceSession(serialize(DECODER))
    *_, (older, older_arrays), (newer, newer_arrays) = generate(ort, session, (3, 1, 1))
    newer[2].update_inplace(np.full(newer[2].shape(), 7, np.float32))
    newer_arrays[2][...] = 7
    found = session.run_with_ort_values(None, values(ort, tokens(1)) | carried(newer))
    assert_close(found[0].numpy(), session.run(None, tokens(1) | carried(newer_arrays))[0])
    assert_close(older[2].numpy(), older_arrays[2])


def test_runs_from_one_cache_go_separate_ways(ort, serialize):
    session = ort.InferenceSession(serialize(DECODER))
    start, arrays = generate(ort, session, (3, 1))[-1]

    def branch(seed):
        return session.run_with_ort_values(None, values(ort, tokens(1, seed)) | carried(start))

    with ThreadPoolExecutor(4) as threads:
        branches = list(threads.map(branch, range(8)))
    for seed, found in enumerate(branches):
        for value, array in zip(found, session.run(None, tokens(1, seed) | carried(arrays))):
            assert_close(value.numpy(), array)


def test_a_cache_survives_a_failed_run_a_pickle_and_a_plain_run(serialize):
    ort, session = glassine.ort, glassine.ort.InferenceSession(serialize(DECODER))
    found, arrays = generate(ort, session, (3, 1))[-1]
    with pytest.raises(glassine.GlassineError):
        session.run_with_ort_values(None, values(ort, {"x": weights(3, 2, 1, 8)}) | carried(found))
    expected = session.run(None, tokens(1) | carried(arrays))[0]
    assert_close(session.run_with_ort_values(["y"], tokens(1) | carried(found))[0].numpy(), expected)
    assert_close(session.run(None, tokens(1) | pickle.loads(pickle.dumps(carried(found))))[0], expected)


class Addresses(glassine.runtime.Observer):
    """Notes where the last step writes."""

    def stop(self, step):
        self.seen = {array.ctypes.data for array in step.outputs.values()}


def run_into(session, feed, buffers):
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name, array in buffers.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)


@pytest.mark.parametrize("length", [0, 1, 300, 301])
def test_bound_buffers_get_the_caches(ort, serialize, length):
    session, feed = ort.InferenceSession(serialize(DECODER)), tokens(1) | past(length)
    expected = session.run(None, feed)
    buffers = {name: np.full_like(array, np.nan) for name, array in zip(("y", *CACHES), expected)}
    run_into(session, feed, buffers)
    later = session.run(None, tokens(1, 5) | past(length))
    for found, array, other in zip(buffers.values(), expected, later):
        assert_close(found, array)
        assert not np.shares_memory(found, other)


def test_a_large_output_is_written_where_it_is_bound_unless_an_input_lies_there(serialize):
    session = glassine.ort.InferenceSession(serialize("g (float[n,n] x) => (float[n,n] y) { y = MatMul(x, x) }"))
    session._model.operators[-1].attach(watcher := Addresses())
    x, y = weights(128, 128), np.zeros((128, 128), np.float32)
    run_into(session, {"x": x}, {"y": y})
    assert watcher.seen == {y.ctypes.data}
    assert_close(y, x @ x)
    run_into(session, {"x": x}, {"y": x})
    np.testing.assert_array_equal(x, y)


def test_a_buffer_that_is_too_small_is_refused_and_not_overrun(serialize):
    session = glassine.ort.InferenceSession(serialize("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    memory = np.zeros(10_002, np.float32)
    with pytest.raises(RuntimeError, match=r"but its buffer is f32\[10000\]"):
        run_into(session, {"x": np.ones(10_001, np.float32)}, {"y": memory[:10_000]})
    assert not memory.any()


def test_a_buffer_of_strings_is_refused_and_not_written(serialize):
    session = glassine.ort.InferenceSession(serialize("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    binding, texts = session.io_binding(), np.full(10_000, "a", object)
    binding.bind_cpu_input("x", np.ones(10_000, np.float32))
    binding.bind_ortvalue_output("y", glassine.ort.OrtValue.ortvalue_from_numpy(texts))
    with pytest.raises(RuntimeError, match="but its buffer is"):
        session.run_with_iobinding(binding)
    assert set(texts) == {"a"}


def test_a_built_file_appends_in_place_too(serialize, tmp_path):
    glassine.build(serialize(DECODER), path := tmp_path / "m.glassine", targets=[glassine.jit.target().name])
    history = generate(glassine.ort, glassine.ort.InferenceSession(path), (3, 1, 1))
    assert len({found[2]._held.contents.ctypes.data for found, _ in history[1:]}) == 1
    for value, array in zip(*history[-1]):
        assert_close(value.numpy(), array)


def test_group_query_attention_extends_a_buffer_that_is_bound_as_past_and_present(ort):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[1,1,64] q, float[1,1,32] k, float[1,2,n,16] pk, float[1,2,n,16] pv, int32[1] last, int64[1,t] mask)
        => (float[1,1,64] y, float[1,2,?,16] keys, float[1,2,?,16] values) {
            shape = Shape(mask)  one = Constant<value=int64 {1}>()  t64 = Gather(shape, one)  total = Cast<to=6>(t64)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                q, k, k, pk, pv, last, total)
        }""")
    session = ort.InferenceSession(model.SerializeToString())
    keys, values, y = weights(1, 2, 256, 16), weights(1, 2, 256, 16, seed=1), np.zeros((1, 1, 64), np.float32)
    for length in (5, 6):
        feed = {"q": weights(1, 1, 64, seed=length), "k": weights(1, 1, 32, seed=length), "pk": keys, "pv": values}
        feed |= {"last": np.array([length], np.int32), "mask": np.ones((1, length + 1), np.int64)}
        expected = session.run(None, feed)
        if ort is glassine.ort:
            session._model.operators[-1].attach(watcher := Addresses())
        run_into(session, feed, {"y": y, "keys": keys, "values": values})
        assert ort is not glassine.ort or watcher.seen > {keys.ctypes.data, values.ctypes.data}
        assert_close(y, expected[0])
        assert_close(keys[:, :, : length + 1], expected[1][:, :, : length + 1])
