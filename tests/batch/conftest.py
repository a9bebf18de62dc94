from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import random_array

import glassine
from glassine import ir, ops
from glassine.dtypes import i64


@dataclass
class Corpus:
    """A small embedding model, and ragged rows of tokens for it."""

    model: Path
    data: Path
    table: np.ndarray
    tokens: list

    def write(self, count, changes=()):
        random = np.random.default_rng(count)
        self.tokens = [random.integers(0, 50, random.integers(1, 9)).tolist() for _ in range(count)]
        for index, row in dict(changes).items():
            self.tokens[index] = row
        columns = {"id": [f"row {index}" for index in range(count)], "tokens": self.tokens}
        pq.write_table(pa.table(columns), self.data, row_group_size=70)

    def states(self, index):
        return np.tanh(self.table[self.tokens[index]])

    def assert_embedded(self, folder, without=()):
        found = pq.read_table(folder).to_pydict()
        rows = [index for index in range(len(self.tokens)) if index not in without]
        assert list(found) == ["_row", "id", "states"]
        assert (found["_row"], found["id"]) == (rows, [f"row {index}" for index in rows])
        np.testing.assert_allclose(found["states"], [self.states(index).mean(0) for index in rows], atol=1e-5)


@pytest.fixture
def corpus(tmp_path):
    made = Corpus(tmp_path / "model.onnx", tmp_path / "data.parquet", random_array((50, 4)), [])
    graph = ir.trace(lambda tokens: {"states": ops.Tanh(ops.Gather(made.table, tokens))}, tokens=i64["batch", "length"])
    glassine.save(graph, made.model)
    made.write(200)
    return made
