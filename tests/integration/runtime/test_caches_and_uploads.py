import hashlib
import http.server
import os
import signal
import threading
from importlib.util import find_spec

import pytest

from windtunnel.runtime import SandboxPolicy


@pytest.fixture
def server():
    """Serves five bytes, cut short under /cut, and keeps the requests."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "9" if self.path == "/cut" else "5")
            self.end_headers()
            self.wfile.write(b"bytes")

        def log_request(self, *_):
            self.server.requests.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as local:
        local.requests, local.url = [], f"http://127.0.0.1:{local.server_port}"
        threading.Thread(target=local.serve_forever, args=[0.01]).start()
        yield local
        local.shutdown()


def test_only_hub_files_that_match_their_digest_are_kept(launch, project, both_guards):
    whole, made_up = (hashlib.sha256(content).hexdigest() for content in (b"weights", b"other weights"))
    config = hashlib.sha1(b"blob 2\0{}").hexdigest()
    child, _ = launch(f"""
        from pathlib import Path
        repo = Path("hub/models--a--b")
        snapshot = repo / "snapshots" / ("c" * 40)
        for folder in (snapshot, repo / "blobs", repo / "refs", Path("hub/datasets")):
            folder.mkdir(parents=True)
        for name, blob, text in [("w", "{whole}", "weights"), ("c", "{config}", "{{}}"), ("m", "{made_up}", "other")]:
            (repo / "blobs" / blob).write_text(text)
            (snapshot / name).symlink_to("../../blobs/" + blob)
        (repo / "blobs/{made_up}.incomplete").write_text("oth")
        (repo / "refs/main").write_text("c" * 40)
        Path("hub/datasets/cache-1.arrow").write_text("mapped")
    """)
    kept = {path.name for path in (project / "hub").rglob("*") if not path.is_dir()}
    assert kept == {"w", whole, "c", config, "main"}
    assert len(child.guard.downloads_kept) == 2


def test_a_complete_download_is_kept_after_ctrl_c(launch, project, server):
    blob = f"models--a--b/blobs/{hashlib.sha256(b'weights').hexdigest()}"
    source = f"""
        import os, time, urllib.request
        os.makedirs("models--a--b/blobs")
        with open("{blob}", "w") as file:
            file.write("weights")
        urllib.request.urlopen("{server.url}"), time.sleep(100)
    """
    server.RequestHandlerClass.log_request = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        launch(source, environment={"no_proxy": "127.0.0.1"})
    assert (project / blob).read_text() == "weights"


def test_only_whole_and_untouched_torch_downloads_are_kept(launch, project, server):
    source = f"""
        import os, torch
        folder = torch.hub.get_dir()
        os.makedirs(folder)
        for name in ("whole", "cut", "changed"):
            torch.hub.download_url_to_file("{server.url}/" + name, f"{{folder}}/{{name}}", progress=False)
        open(f"{{folder}}/changed", "w").write("made up")
    """
    launch(source, environment={"TORCH_HOME": str(project / "torch"), "no_proxy": "127.0.0.1"})
    assert {path.name: path.read_text() for path in (project / "torch/hub").iterdir()} == {"whole": "bytes"}


def test_compiler_caches_are_not_real_even_where_writing_is_allowed(launch, project):
    source = "import os; print(os.environ['TRITON_CACHE_DIR'], os.environ['TORCHINDUCTOR_CACHE_DIR'])"
    child, printed = launch(source, sandbox=SandboxPolicy((project,)), environment={"TRITON_CACHE_DIR": str(project)})
    assert all(folder.startswith(str(child.folder.parent)) for folder in printed.out.split())


def test_a_tracker_is_off_whatever_the_script_asks(launch, script):
    script("import os\ndef init(mode=None): print(mode, os.environ['WANDB_MODE'])", "wandb.py")
    child, printed = launch("import wandb; wandb.init(mode='online')", environment={"WANDB_MODE": "online"})
    assert printed.out == "disabled disabled\n"
    assert child.guard.switched_off == ["wandb"]


UPLOADS = {
    "wandb": "import wandb; wandb.login(); wandb.init(mode='online').log({'loss': 1}); wandb.finish()",
    "mlflow": """
        import mlflow, sys
        mlflow.set_tracking_uri(sys.argv[1])
        mlflow.set_experiment("real")
        mlflow.log_metric("loss", 1), mlflow.log_artifact("train.py")
        mlflow.MlflowClient(sys.argv[1], sys.argv[1]).create_registered_model("model")
    """,
    "huggingface_hub": """
        from huggingface_hub import HfApi, create_repo, upload_folder
        repo = create_repo("me/model", exist_ok=True).repo_id
        upload_folder(repo_id=repo, folder_path=".", run_as_future=True).result().commit_url
        HfApi().delete_repo(repo)
    """,
    "boto3": """
        import boto3, sys
        keys = dict(aws_access_key_id="test", aws_secret_access_key="test", region_name="us-east-1")
        boto3.client("s3", endpoint_url=sys.argv[1], **keys).upload_file("train.py", "bucket", "ckpt.pt")
    """,
}


@pytest.mark.parametrize("library", UPLOADS)
def test_an_upload_seems_to_succeed_and_reaches_no_server(launch, server, library):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    addresses = {"HF_ENDPOINT": server.url, "WANDB_BASE_URL": server.url, "AWS_EC2_METADATA_DISABLED": "true"}
    child, _ = launch(UPLOADS[library], server.url, environment=addresses)
    assert server.requests == []
    assert child.guard.switched_off
