"""Models named "hf://...", fetched by the real client from a hub that the test serves."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import onnx
import pytest
from onnxio.files import weighted_model
from small_models import assert_dense, dense

import glassine
from glassine.errors import ModelError, UnsupportedError

COMMIT = "a" * 40
SCRIPT = """
import json, sys, glassine
def attempt(address):
    try:
        return [path.name for path in glassine.load(address).info["files"]][0]
    except glassine.GlassineError as error:
        return str(error)
print(json.dumps({address: attempt(address) for address in sys.argv[1:]}))
"""
OUTCOMES = {
    "hf://me/net/onnx/m.onnx": "m.onnx",
    "hf://me/net@v1/onnx/m.onnx": "m.onnx",
    "hf://me/net/model.onnx": "there is no such file; it holds onnx/m.onnx",
    "hf://me/net@v9/onnx/m.onnx": 'it has no revision "v9"',
    "hf://me/nothing/m.onnx": "no such repository",
    "hf://me/gated/m.onnx": "accept its terms",
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        headers, body = self.answer(self.path.partition("?")[0].strip("/").split("/"))
        self.send_response(404 if "X-Error-Code" in headers else 200)
        for header in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def answer(self, parts):
        if "tree" in parts:
            listing = [{"type": "file", "path": "onnx/m.onnx", "size": 1, "oid": COMMIT}]
            return {}, json.dumps(listing).encode()
        if parts[1] != "net":
            return {"X-Error-Code": "GatedRepo" if parts[1] == "gated" else "RepoNotFound"}, b""
        if parts[3] not in ("main", "v1", COMMIT):
            return {"X-Error-Code": "RevisionNotFound"}, b""
        if not (path := self.server.folder.joinpath(*parts[4:])).is_file():
            return {"X-Error-Code": "EntryNotFound"}, b""
        return {"ETag": hashlib.sha1(path.read_bytes()).hexdigest()}, path.read_bytes()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def load_all(tmp_path):
    """Serve a hub, and give a function that loads addresses in a new process: the client reads its settings once."""
    pytest.importorskip("huggingface_hub")
    (tmp_path / "onnx").mkdir()
    onnx.save(weighted_model()[0], tmp_path / "onnx" / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()
        }
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_POSITION": "-1"}  # which draws bars without a terminal

        def load_all(addresses, **settings):
            command = [sys.executable, "-c", SCRIPT, *addresses]
            done = subprocess.run(
                command, env=environment | settings, capture_output=True, encoding="utf-8", check=True
            )
            return json.loads(done.stdout), done.stderr

        yield load_all
        server.shutdown()


def test_a_model_is_fetched_with_its_data_or_the_obstacle_is_named(load_all):
    outcomes, progress = load_all(OUTCOMES)
    for address, expected in OUTCOMES.items():
        assert outcomes[address] == expected if expected == "m.onnx" else expected in outcomes[address]
    assert "m.onnx_data" in progress and "%|" in progress
    cached, new = load_all(["hf://me/net/onnx/m.onnx", "hf://me/net/new.onnx"], HF_HUB_OFFLINE="1")[0].values()
    assert cached == "m.onnx" and "out of reach and the cache has no copy" in new


class HubCache:
    """The hub's cache with one repository, whose files may be blobs of its own or links into the shared store."""

    def __init__(self, root, shared):
        self.store, repository = root / "hub" / "blobs", root / "hub" / "models--me--net"
        self.blobs, self.folder = repository / "blobs", repository / "snapshots" / COMMIT / "onnx"
        self.model, self.data = self.folder / "m.onnx", self.folder / "m.data"
        for folder in (self.store, self.blobs, self.folder):
            folder.mkdir(parents=True)
        (self.store / ".huggingface-shared-blobs").write_text("1\n")
        onnx.save(dense(), self.model, save_as_external_data=True, location="m.data", size_threshold=0)
        for path, digit in ((self.model, "1"), (self.data, "2")):
            link(path, path.rename(self.blobs / path.name))
            if path.name in shared:
                stored = self.store / (digit * 2) / (digit * 64)
                stored.parent.mkdir()
                link(self.blobs / path.name, (self.blobs / path.name).rename(stored))


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


needs_links = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


@needs_links
@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("m.data",), ("m.onnx", "m.data")], ids=str)
def test_either_file_may_be_in_the_shared_store(tmp_path, shared):
    hub = HubCache(tmp_path, shared)
    link(tmp_path / "latest.onnx", hub.model)
    (tmp_path / "alias").symlink_to("hub")
    for path in (hub.model, tmp_path / "latest.onnx", tmp_path / "alias" / hub.model.relative_to(tmp_path / "hub")):
        assert_dense(glassine.compile(path))


def moved(hub, source, target):
    target.parent.mkdir(exist_ok=True)
    link(source, hub.data.resolve().rename(target))


WAYS_OUT = {
    "an unmarked store": lambda hub: (hub.store / ".huggingface-shared-blobs").unlink(),
    "a link that skips the repository": lambda hub: link(hub.data, hub.data.resolve()),
    "a neighbour of the model in the store": lambda hub: moved(hub, hub.data, hub.store / "11" / ("1" * 63 + "f")),
    "a file of the store that is no blob": lambda hub: moved(hub, hub.blobs / "m.data", hub.store / "22" / "notes"),
    "a blob that links out of the cache": lambda hub: moved(hub, hub.blobs / "m.data", hub.store.parents[1] / "other"),
    "a store that links out of the cache": lambda hub: moved(hub, hub.data.resolve(), hub.store.parents[1] / "other"),
}


@needs_links
@pytest.mark.parametrize("way_out", WAYS_OUT)
def test_the_shared_store_opens_no_other_way_out_of_the_folder(tmp_path, way_out):
    hub = HubCache(tmp_path, ("m.onnx", "m.data"))
    WAYS_OUT[way_out](hub)
    assert hub.data.is_file()
    with pytest.raises(ModelError, match="links outside the model's folder"):
        glassine.load(hub.model)


def test_an_address_must_name_a_file():
    with pytest.raises(ModelError, match="hf://me/net names no file"):
        glassine.load("hf://me/net")


def test_a_link_from_the_browser_is_translated_and_not_followed():
    with pytest.raises(ModelError, match=r'name it as "hf://me/net@v1/onnx/m\.onnx"'):
        glassine.load("https://huggingface.co/me/net/blob/v1/onnx/m.onnx?download=true")


def test_without_the_client_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UnsupportedError, match=r"glassine\[hub\]"):
        glassine.load("hf://me/net/m.onnx")
