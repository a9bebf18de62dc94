"""Write `samples/` with the glassine that is imported, which must be a checkout of the release."""

import contextlib
import gzip
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import models
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import surface

import glassine
from glassine import batch, cache, ops
from glassine.dtypes import f32
from glassine.ir import trace
from glassine.passes import IdentityRemoval
from glassine.rewrite import rule

SAMPLES = Path(__file__).parent / "samples"


def pickles(scratch):
    path, external, data = scratch / "model.onnx", scratch / "external.onnx", models.shifted().SerializeToString()
    path.write_bytes(data)
    onnx.save(models.shifted(), external, save_as_external_data=True, location="weights", size_threshold=0)
    traced = trace(lambda x, z: {"y": ops.Relu(ops.MatMul(x, models.WEIGHTS) + z)}, x=f32["n", 4], z=f32["n", 8])
    stream = glassine.Stream(models.RUNNING_SUM.encode(), {"t": "s"})
    stream.run({"x": models.ROWS[0]})
    decoder = glassine.Stream(models.DECODER.encode(), {"present_*": "past_*"})
    for index in range(2):
        decoder.run(models.token_feed(index))
    assert decoder._caches, "its key-value cache does not grow in place"
    made = {
        "path": glassine.compile(path),
        "path-from-cache": glassine.compile(path),
        "external-data": glassine.compile(external),
        "bytes": glassine.compile(data),
        "graph": glassine.compile(glassine.load(models.branching())),
        "function": glassine.compile(glassine.load(models.calling())),
        "optimized": glassine.compile(glassine.optimize(glassine.load(models.calling()))),
        "traced": glassine.compile(traced),
        "options": glassine.compile(
            data, precision="int8", keep_f32="prod*", shapes={"n": 3}, executor="dag", threads=3, memory_limit=10**8
        ),
        "reference-with-pass": glassine.compile(data, backend="reference", passes=[IdentityRemoval()]),
        "unpicklable-pass": glassine.compile(data, passes=[rule(lambda x: ops.Abs(x))(lambda x: None)]),
        "predictor": batch.Predictor(models.dense().SerializeToString(), keep="id", batch_size=2, threads=1),
        "stream": stream,
        "decoder-stream": decoder,
    }
    assert cache.entries(), "the cache did not work, so no sample came from it"
    (SAMPLES / "pickles").mkdir()
    for name, value in made.items():
        (SAMPLES / "pickles" / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(value), mtime=0))


def jobs():
    (folder := SAMPLES / "batch").mkdir()
    model, data = folder / "model.onnx", folder / "data.parquet"
    onnx.save(models.dense(), model, save_as_external_data=True, location="weights", size_threshold=0)
    cells = [None if index in models.BAD_ROWS else row.tolist() for index, row in enumerate(models.ROWS)]
    table = pa.table({"id": [f"row {i}" for i in range(len(cells))], "x": pa.array(cells, pa.list_(pa.float32()))})
    pq.write_table(table, data)
    os.utime(data, models.DATA_TIME)

    def stop_halfway(stage, done, total):
        if stage == "rows" and 2 * done >= total:
            raise KeyboardInterrupt

    batch.run(batch.Predictor(model), data, folder / "finished", part_rows=3)
    with contextlib.suppress(KeyboardInterrupt):
        batch.run(batch.Predictor(model), data, folder / "half-done", part_rows=3, progress=stop_halfway)


def control_edges():
    text = "g (float[4] x) => (float[4] y, float[4] z) { [a] y = Relu(x) [b] unused = Neg(x) [c] z = Abs(x) }"
    graph = glassine.load(('<ir_version: 9, opset_import: ["" : 17]>' + text).encode())
    nodes = {node.name: node for node in graph}
    nodes["a"].add_control_predecessor(nodes["b"])
    nodes["b"].add_control_predecessor(nodes["c"])
    glassine.save(graph, SAMPLES / "control-edges.onnx")


def public_surface():
    names = surface.names(Path(glassine.__file__).parents[2])
    flat = {f"{module}:{name}": value for module, inside in names.items() for name, value in inside.items()}
    sections = [
        f'"{title}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items()) + "\n}"
        for title, items in (("names", flat), ("commands", surface.commands()))
    ]
    (SAMPLES / "surface.json").write_text("{" + ",\n".join(sections) + "}\n")  # one line for each entry


if __name__ == "__main__":
    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GLASSINE_CACHE"] = os.path.join(scratch, "cache")
        pickles(Path(scratch))
        jobs()
    control_edges()
    public_surface()
