"""The serving example, on a port of its own."""

import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from support import random_array

import glassine
from glassine import ir, ops
from glassine.dtypes import i64

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve.py"


def post(port, texts):
    body, headers = json.dumps({"texts": texts}).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/embed", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return json.load(reply)["embeddings"]


def mapped_files(process, folder):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line[line.index(str(folder)) :] for line in lines if str(folder) in line}


def test_two_workers_answer_from_one_mapped_copy_of_the_weights(tmp_path):
    pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "thin": 1, "paper": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    table = random_array((20_000, 64))
    glassine.save(
        ir.trace(lambda input_ids: ops.Gather(table, input_ids), input_ids=i64["n", "t"]), tmp_path / "m.onnx"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    command = [sys.executable, EXAMPLE, "--model", "m.onnx", "--tokenizer", "tokenizer.json", "--port", str(port)]
    environment = os.environ | {"GLASSINE_CACHE": str(cache := tmp_path / "cache")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            log, workers = "", []
            while log.count("startup complete") < 2:
                log += (line := server.stderr.readline())
                assert line and "Traceback" not in line, log
                if "Started server process" in line:
                    workers.append(line.partition("[")[2].partition("]")[0])
            sums = np.array([table[1] + table[2], table[2]])
            expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
            np.testing.assert_allclose(post(port, ["thin paper", "paper"]), expected, atol=1e-6)
            with pytest.raises(urllib.error.HTTPError, match="422"):
                post(port, [])
            if sys.platform == "linux":
                first, second = (mapped_files(worker, cache) for worker in workers)
                assert first == second and sum(map(os.path.getsize, first)) > table.nbytes
        finally:
            server.terminate()
            server.communicate(timeout=60)
