"""A real local Ray. It probes the network by itself, so it runs only in a namespace that has nothing but loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from importlib.util import find_spec

import pytest

# In a namespace of process ids as well, so that whatever Ray started ends with the script.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def isolated():
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if (
        not shutil.which("unshare")
        or subprocess.run([*ISOLATED, *WITH_LOOPBACK, "true"], capture_output=True).returncode
    ):
        pytest.skip("no network namespace with only loopback can be made here")

    def python(*words):
        with tempfile.TemporaryDirectory() as scratch:  # the paths of Ray's sockets must be short
            command = [*ISOLATED, *WITH_LOOPBACK, sys.executable, *map(str, words)]
            environment = os.environ | QUIET | {"RAY_TMPDIR": scratch}
            ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert ended.returncode == 0, ended.stderr[-4000:]
        return ended.stdout

    return python


def test_a_job_loses_no_row_when_one_of_two_workers_is_killed(isolated, corpus, tmp_path):
    corpus.write(600, {77: None})
    script = """
        import os, signal, subprocess, sys
        from pathlib import Path
        import pyarrow.parquet as pq
        import ray
        from glassine.batch import Predictor, run

        model, data, out, notes = sys.argv[1:]

        class Doomed(Predictor):
            def __call__(self, batch):
                Path(notes, f"{os.getpid()} {id(self.model)} {self.model._recipe.options.threads}").touch()
                if "row 300" in batch["id"].to_pylist() and not os.path.exists(notes + ".killed"):
                    Path(notes + ".killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                return super().__call__(batch)

        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
        assert run(Doomed(model, pool="mean"), data, out, part_rows=50, ray="auto", workers=2).rejected == 1

        rows = ray.data.from_arrow(pq.read_table(data).slice(100, 20)).repartition(2)
        own = rows.map_batches(Predictor(model, pool="mean"), batch_size=5).take_all()
        written = {row["id"]: row["states"] for row in pq.read_table(out).to_pylist()}
        assert len(own) == 20 and all(list(row["states"]) == written[row["id"]] for row in own)

        words = "batch", model, data, "-o", out + "-joined", "--pool", "mean", "--workers", "1"
        address = ray.get_runtime_context().gcs_address
        subprocess.run([sys.executable, "-m", "glassine", *words, "--ray", address], check=True)
    """
    (notes := tmp_path / "notes").mkdir()
    isolated("-c", textwrap.dedent(script), corpus.model, corpus.data, tmp_path / "out", notes)
    corpus.assert_embedded(tmp_path / "out", without=[77])
    corpus.assert_embedded(tmp_path / "out-joined", without=[77])
    assert (tmp_path / "notes.killed").exists()
    processes, _, threads = zip(*(note.name.split() for note in notes.iterdir()))
    assert len(processes) == len(set(processes)) >= 2, "each worker compiles once"
    assert set(threads) == {"1"}


def test_the_command_starts_a_ray_of_its_own(isolated, corpus, tmp_path):
    lines = (json.dumps({"id": f"row {index}", "ids": row}) for index, row in enumerate(corpus.tokens))
    (data := tmp_path / "data.jsonl").write_text("\n".join(lines))
    words = "batch", corpus.model, data, "-o", tmp_path / "out", "--map", "tokens=ids", "--pool", "mean"
    printed = isolated("-m", "glassine", *words, "--part-rows", 64, "--ray", "--workers", 1)
    assert printed.startswith("Read 200 rows: scored 200, set aside 0.")
    corpus.assert_embedded(tmp_path / "out")
