"""The real Hub client, against a server of the test's own."""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.plan.model import find_model
from windtunnel.runtime import Interpreter

pytestmark = pytest.mark.skipif(not find_spec("huggingface_hub"), reason="needs huggingface_hub")
PYTHON = Interpreter(Path(sys.executable), "3.12.0", "2.13.0")
CONFIG = b'{"model_type": "gpt2"}'
ANSWERS = {
    "open": (200, ""),
    "gated": (403, "GatedRepo"),
    "missing": (401, "RepoNotFound"),
    "adapter": (404, "EntryNotFound"),
    "blocked": (403, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.add(self.path)
        status, code = ANSWERS.get(self.path.split("/")[2], (404, ""))
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": len(CONFIG)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


def test_only_the_config_is_fetched_and_then_it_works_offline(hub, monkeypatch):
    model, _ = find_model("https://huggingface.co/org/open", PYTHON)
    assert (model.source, model.config) == ("org/open", {"model_type": "gpt2"})
    assert {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path} == {"config.json"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert find_model("org/open", PYTHON)[0] == model
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        find_model("org/gated", PYTHON)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gated", "is gated"),
        ("missing", "There is no model"),
        ("adapter", "no config.json"),
        ("blocked", r"refused .*\(HTTP 403\).*hf auth login.*config.json"),
    ],
)
def test_a_refusal_is_explained(name, words):
    with pytest.raises(InputError, match=words):
        find_model(f"org/{name}", PYTHON)


def test_no_network_is_not_taken_for_a_missing_model(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="Cannot reach"):
            find_model("org/open", PYTHON)
