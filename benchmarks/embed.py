"""Embed a Parquet file of token rows: `python -m benchmarks.embed ENGINE MODEL DATA OUT THREADS`.

It prints the seconds that it took, loading the model included, and its peak resident megabytes.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.engines import Engine
from benchmarks.probe import _megabytes

BATCH = 32
STRIDE = 4
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def with_glassine(model: str, data: str, out: str, threads: int) -> float:
    """What `glassine batch --pool mean` does."""
    from glassine.batch import Predictor, run

    run(Predictor(model, pool="mean", threads=threads), data, out)
    return 0


def with_onnxruntime(model: str, data: str, out: str, threads: int) -> float:
    """The loop that a careful user writes: all rows sorted by length, each batch padded to its longest.

    It runs one batch in `STRIDE`, and returns the seconds that the others would take at the same rate for each token.
    """
    session, table = Engine("onnxruntime", threads).compile(model), pq.read_table(data)
    columns = {name: table[name].to_numpy() for name in INPUTS}
    lengths = np.array([len(row) for row in columns["input_ids"]])
    batches = np.split(np.argsort(lengths, kind="stable"), range(BATCH, len(lengths), BATCH))
    tokens, embeddings, began = [len(rows) * lengths[rows].max() for rows in batches], [], time.perf_counter()
    for rows in batches[::STRIDE]:
        is_token = np.arange(lengths[rows].max()) < lengths[rows, np.newaxis]
        feed = {name: np.zeros(is_token.shape, np.int64) for name in INPUTS}
        for name, padded in feed.items():
            padded[is_token] = np.concatenate(columns[name][rows])
        weights = (is_token / lengths[rows, np.newaxis]).astype(np.float32)
        embeddings.append(np.einsum("btw,bt->bw", session.run(feed)[0], weights))
    skipped = (time.perf_counter() - began) * (sum(tokens) / sum(tokens[::STRIDE]) - 1)
    found, ids = np.concatenate(embeddings), table["id"].take(np.concatenate(batches[::STRIDE]))
    column = pa.FixedSizeListArray.from_arrays(found.ravel(), found.shape[1])
    Path(out).mkdir()
    pq.write_table(pa.table({"id": ids, "embedding": column}), Path(out, "all.parquet"), use_dictionary=False)
    return skipped


if __name__ == "__main__":
    library, model, data, out, threads = sys.argv[1:]
    began = time.perf_counter()
    skipped = {"glassine": with_glassine, "onnxruntime": with_onnxruntime}[library](model, data, out, int(threads))
    print(time.perf_counter() - began + skipped, _megabytes("VmHWM"))
