import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import windtunnel
from windtunnel.render.guard import guard_rows
from windtunnel.runtime import SandboxPolicy


def fill(folder):
    for name in ("ckpt.pt", "log.txt", "old/a.txt", "old/deep/b.txt", "keep/c.txt", "keep/d.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"real {name}")
    (folder / "latest").symlink_to("keep")


EVERYDAY = """
    import glob, gzip, logging, os, pathlib, pickle, shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile
    P = pathlib.Path
    with open("ckpt.pt", "w") as file:
        file.write("made up")
        print(file.name)
    with open("log.txt", "a") as file:
        file.write(" and more")
    P("runs/1").mkdir(parents=True)
    P("runs/1/x").write_text("x")
    P("latest/c.txt").write_text("through a link")
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("atomic")
    shutil.move(file.name, "keep/d.txt")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        P(folder, "t").write_text("t")
        os.replace(P(folder, "t"), "runs/t")
    shutil.copytree("old", "copy")
    os.rename("old", "older")
    shutil.rmtree("older/deep")
    os.mkdir("old")
    os.remove("latest")
    os.symlink("runs/1", "latest")
    os.link("log.txt", "log.bak")
    os.chmod("log.txt", 0o600)
    with sqlite3.connect("runs/db") as db:
        db.execute("create table t as select 1")
    print(sqlite3.connect("file:runs/db?mode=ro", uri=True).execute("select * from t").fetchall())
    with tarfile.open("all.tar", "w") as tar:
        tar.add("copy")
    print(sorted(tarfile.open("all.tar").getnames()))
    os.remove("all.tar"), os.remove("runs/db")
    P("runs/made.py").write_text("VALUE = 7")
    sys.dont_write_bytecode = True
    sys.path.append("runs")
    import made
    os.chdir("runs/1")
    print(made.VALUE, P.cwd().name, P("../../ckpt.pt").read_text(), sorted(os.listdir("../..")))
    os.chdir("../..")
    print(subprocess.check_output([sys.executable, "-c", "open('sub', 'w').write(open('ckpt.pt').read())"]))
    print(glob.glob("latest/*"), pickle.loads(pickle.dumps(os.stat))("sub").st_size)
    print(sorted((str(path), path.is_file() and path.read_text()) for path in P().rglob("*.txt")))
    print(sorted((top, sorted(folders), sorted(files)) for top, folders, files in os.walk(".")))
    for wrong in (lambda: open("no/x", "w"), lambda: open("ckpt.pt", "x"), lambda: os.mkdir("keep"),
                  lambda: os.rmdir("keep"), lambda: os.remove("old/a.txt"), lambda: os.listdir("older/deep")):
        try:
            wrong()
        except OSError as error:
            print(error)
"""


def test_the_script_sees_what_it_would_unguarded_and_nothing_changes(
    launch, project, every_guard, snapshot, tmp_path_factory
):
    fill(project)
    before = snapshot(project)
    child, printed = launch(EVERYDAY)
    assert snapshot(project) == before
    twin = shutil.copytree(project, tmp_path_factory.mktemp("twin") / "project", symlinks=True)
    assert printed.out == subprocess.check_output([sys.executable, "train.py"], cwd=twin, text=True)
    assert {str(project / name) for name in ("ckpt.pt", "runs/1/x", "sub")} <= set(child.guard.diverted)
    assert not ("overlay" in every_guard and child.guard.overlaid)
    assert not ("landlock" in every_guard and child.guard.landlock)


def test_torch_numpy_and_loader_workers_write_and_read_back(launch, project, both_guards, snapshot):
    fill(project)
    before = snapshot(project)
    _, printed = launch("""
        import numpy, os, torch

        def mark(worker):
            open(f"worker-{os.getpid()}", "w").close()

        if __name__ == "__main__":
            torch.save(torch.ones(2), "ckpt.pt")
            numpy.save("keep/a.npy", numpy.ones(3))
            numpy.load("keep/a.npy", mmap_mode="r+")[0] = 5
            print(torch.load("ckpt.pt", mmap=True).sum().item(), numpy.load("keep/a.npy").sum())
            for how in ("fork", "spawn" if os.environ["WINDTUNNEL_GUARD_SKIP"] else "forkserver"):
                options = dict(num_workers=1, multiprocessing_context=how, worker_init_fn=mark)
                print(sum(torch.utils.data.DataLoader(torch.arange(4), **options)).item())
            print(sum(name.startswith("worker-") for name in os.listdir()))
    """)
    assert printed.out.split() == ["2.0", "7.0", "6", "6", "2"]
    assert snapshot(project) == before


NATIVE = {
    "safetensors": """
        import numpy, safetensors.numpy as st
        st.save_file({"w": numpy.ones(3)}, "ckpt.pt")
        print(len(st.load_file("ckpt.pt")["w"]))
    """,
    "pyarrow": """
        import pyarrow as pa, pyarrow.parquet as pq
        pq.write_table(pa.table({"a": [1, 2, 3]}), "ckpt.pt")
        table = pq.read_table("ckpt.pt")
        with pa.OSFile("log.txt", "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
            writer.write(table)
        print(len(pa.ipc.open_file(pa.memory_map("log.txt")).read_all()))
    """,
    "h5py": """
        import h5py
        with h5py.File("ckpt.pt", "w") as file:
            file["a"] = [1, 2, 3]
        print(len(h5py.File("ckpt.pt")["a"]))
    """,
}


@pytest.mark.parametrize("library", NATIVE)
def test_native_writers_are_diverted(launch, project, both_guards, snapshot, library):
    pytest.importorskip(library)
    fill(project)
    before = snapshot(project)
    assert launch(NATIVE[library])[1].out == "3\n"
    assert snapshot(project) == before


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's part needs Linux")
@pytest.mark.parametrize(
    ("skip", "seen"),
    [
        *((skip, "made up\n") for skip in ("", "landlock", "overlay", "overlay,landlock")),
        ("overlay,ptrace", "real ckpt.pt"),
        ("overlay,ptrace,landlock", ""),
    ],
)
def test_another_program_is_diverted_or_refused_or_not_started(launch, project, monkeypatch, skip, seen):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", skip)
    fill(project)
    child, printed = launch("import os; os.system('echo made up > ckpt.pt; cat ckpt.pt')")
    assert ((project / "ckpt.pt").read_text(), printed.out) == ("real ckpt.pt", seen)
    assert ("could write for real" in dict(guard_rows(child.guard))["Sandbox"]) == (not child.guard.landlock)


@pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")
def test_files_move_between_folders_under_the_first_landlock(launch, monkeypatch):
    """A ruleset that does not name the right to move refuses each move, as Linux 5.13 to 5.18 do."""
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", "overlay")
    _, printed = launch("""
        import os
        from _windtunnel.child.sandbox import landlock
        landlock._REFER = landlock._TRUNCATE = 0
        landlock.confine(["/"], hides_gpus=False)
        os.makedirs("a/b"), open("a/b/x", "w").write("moved")
        os.replace("a/b/x", "a/y"), os.rename("a", "c")
        print(open("c/y").read(), os.listdir("c/b"))
    """)
    assert printed.out == "moved []\n"


def test_an_allowed_path_is_written_for_real(launch, project, every_guard):
    fill(project)
    source = "import os; open('new', 'w').write('1'); os.rename('new', 'keep/new'); os.rename('log.txt', 'keep/log')"
    child, _ = launch(source, sandbox=SandboxPolicy((Path("keep"),)))
    assert (project / "keep/new").read_text() == "1"
    assert (project / "keep/log").read_text() == (project / "log.txt").read_text()
    assert "writes to keep were real" in str(guard_rows(child.guard))


def test_a_later_run_on_the_same_layer_finds_the_files(launch, project, both_guards, tmp_path_factory):
    source = "open('count', 'a').write('x'); print(open('count').read())"
    layer = tmp_path_factory.mktemp("layer")
    printed = [launch(source, **options)[1].out for options in ({"layer": layer}, {"layer": layer}, {})]
    assert printed == ["x\n", "xx\n", "x\n"]


def test_the_scratch_folder_is_gone_afterwards(launch):
    child, printed = launch("import os, tempfile; folder = tempfile.mkdtemp(); os.chmod(folder, 0); print(folder)")
    assert not os.path.exists(printed.out.strip())
    assert not child.folder.parent.exists()


def test_a_user_without_privileges_is_guarded(project, script):
    """Runs in a user namespace of the test's own, as an ordinary user who owns the project."""
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    if not shutil.which("unshare") or subprocess.run([*as_user, "true"], capture_output=True).returncode:
        pytest.skip("no user namespaces here")
    fill(project)
    script("import os; os.rename('old', 'older'); os.system('echo made up > ckpt.pt'); print(os.getuid())")
    parent = """
        import pathlib, sys
        from windtunnel.runtime import *
        python = Interpreter(pathlib.Path(sys.executable), "", None)
        with run_child(make_job(["train.py"], None), python, None, {}, limits=Limits(), output="stdout") as child:
            print(child.returncode, bool(child.guard.overlaid or child.guard.landlock))
    """
    environment = {**os.environ, "PYTHONPATH": str(Path(windtunnel.__file__).parents[1])}
    words = subprocess.check_output([*as_user, sys.executable, "-c", dedent(parent)], env=environment).split()
    assert words[:2] == [b"1000", b"0"]
    assert (project / "old/a.txt").exists()
    assert ((project / "ckpt.pt").read_text() == "real ckpt.pt") == (words[2] == b"True")
