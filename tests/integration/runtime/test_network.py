"""What reaches servers that the tests set up, from real processes in the sandbox."""

import contextlib
import http.server
import os
import shutil
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
from textwrap import dedent

import pytest
import trustme

from windtunnel.core.units.hosts import parse_endpoint
from windtunnel.runtime.sandbox import SandboxPolicy
from windtunnel.runtime.sandbox.gateway import _relay
from windtunnel.runtime.sandbox.rules import Address, Rules, only_reads

PRELUDE = """
import os, socket, subprocess, sys
from urllib.request import Request, urlopen
def use_gpu():
    open(os.path.join(os.path.dirname(os.environ["TMPDIR"]), "gpu-in-use"), "w").close()
"""
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.received.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        location = self.path.partition("/to/")[2]
        body = b"real" * (1 << 20 if self.path == "/large" else 1)
        self.send_response(302 if location else 200)
        self.send_header("Location", location)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def do_CONNECT(self):
        self.server.received.append(f"CONNECT {self.path} {self.headers['Proxy-Authorization']}")
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(OSError):
                _relay(self.connection, server)
        self.close_connection = True

    def log_message(self, *_):
        pass


class Socks(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        self.rfile.read(3)
        self.wfile.write(b"\5\0")
        host = self.rfile.read(self.rfile.read(5)[4])
        port = int.from_bytes(self.rfile.read(2), "big")
        self.server.received.append(host.decode())
        with socket.create_connection(("127.0.0.1", port)) as server, contextlib.suppress(OSError):
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            _relay(self.connection, server)


class Database(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.received.append("connected")
        self.request.sendall(b"220 hello\r\n")
        self.server.received.append(self.request.recv(100).decode())


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(handler=Web, tls=None, path=None, host="127.0.0.1"):
            kind = socketserver.ThreadingUnixStreamServer if path else socketserver.ThreadingTCPServer
            server = stack.enter_context(kind(path or (host, 0), handler))
            server.received, server.daemon_threads = [], True
            server.port = None if path else server.server_address[1]
            server.url = f"https://localhost:{server.port}" if tls else f"http://{host}:{server.port}"
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """For a server whose authority the user trusts."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        yield f"{folder}/service"


@pytest.fixture(params=["", "overlay", "seccomp"], ids=lambda skip: f"without[{skip}]")
def every_level(request, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", request.param)


@pytest.fixture
def run(launch, monkeypatch):
    """Returns what was held back, as (kind, action, target), and what was printed."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def run(source, *arguments, allow=(), **options):
        policy = SandboxPolicy(allow_network=tuple(map(parse_endpoint, allow)))
        child, printed = launch(PRELUDE + dedent(source), *map(str, arguments), sandbox=policy, **options)
        return [(each.kind, each.action, each.target) for each in child.guard.held_back], printed.out

    return run


@pytest.mark.parametrize("is_secure", [False, True], ids=["http", "https"])
def test_a_download_works_and_a_change_only_seems_to(run, serve, tls, every_level, is_secure):
    server = serve(tls=tls if is_secure else None)
    source = """
        print(len(urlopen(sys.argv[1] + "/large").read()))
        print(urlopen(sys.argv[1] + "/hook", b"x" * 5_000_000).status)
        print(urlopen(Request(sys.argv[1] + "/old.pt", method="DELETE")).read())
    """
    held, printed = run(source, server.url)
    assert printed.split() == [str(4 << 20), "200", "b'{}'"]
    assert server.received == ["GET /large"]
    target = server.url.partition("//")[2]
    assert held == [("request", "POST", target), ("request", "DELETE", target)]


def test_each_request_on_one_connection_is_judged(run, serve):
    server = serve()
    source = """
        import http.client
        connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
        for method, body in [("GET", None), ("PUT", iter([b"a", b"b"])), ("GET", b"loss"), ("GET", None)]:
            connection.request(method, "/", body)
            print(connection.getresponse().read().decode())
    """
    assert run(source, server.port)[1].split() == ["real", "{}", "{}", "real"]
    assert server.received == ["GET /", "GET /"]


def test_once_the_gpu_is_in_use_only_known_hosts_are_read(run, serve, every_level, monkeypatch):
    known, mirror, hub, new = serve(), serve(), serve(), serve()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    source = """
        known, mirror, hub, new = sys.argv[1:]
        urlopen(known)
        use_gpu()
        print(*(urlopen(url).read().decode() for url in (known, f"{hub}/to/{mirror}", f"{new}/ping?loss=1")))
        try:
            urlopen(f"{new}/data.tar.gz")
        except OSError as error:
            print(error)
    """
    held, printed = run(source, known.url, mirror.url, hub.url, new.url)
    assert printed.startswith("real real {}\n")
    assert f"--allow-network 127.0.0.1:{new.port}" in printed
    assert new.received == []
    assert set(held) == {("download", "GET", f"127.0.0.1:{new.port}")}


def test_a_call_to_a_name_that_is_unknown_here_seems_to_succeed(run, every_level):
    source = """
        import _socket
        def look_up(host, port, family=0, kind=0, *_, real=_socket.getaddrinfo):
            return real(host, port, family, kind, 0, socket.AI_NUMERICHOST)  # No name is known, and no server is asked.
        _socket.getaddrinfo = look_up
        use_gpu()
        print(urlopen("https://tracker.invalid/runs", b"loss").status)
    """
    assert run(source) == ([("request", "POST", "tracker.invalid:443")], "200\n")


def test_a_real_host_is_checked_as_the_script_asks(run, serve, tls, tmp_path, monkeypatch):
    server = serve(tls=tls)
    monkeypatch.delenv("SSL_CERT_FILE")
    source = "import ssl; print(urlopen(sys.argv[1], context={}).read())"
    run(source.format("None"), server.url, expect=1)
    assert server.received == []
    for context in (f"ssl.create_default_context(cafile='{tmp_path}/ca.pem')", "ssl._create_unverified_context()"):
        assert run(source.format(context), server.url) == ([], "b'real'\n")


@pytest.mark.parametrize("library", ["requests", "aiohttp"])
def test_a_library_with_its_own_trust_works(run, serve, tls, every_level, library):
    pytest.importorskip(library)
    server = serve(tls=tls)
    sources = {
        "requests": """
            import certifi, requests
            print(*(call(sys.argv[1], verify=certifi.where()).text for call in (requests.get, requests.post)))
        """,
        "aiohttp": """
            import aiohttp, asyncio
            async def main():
                async with aiohttp.ClientSession() as session:
                    print(*[await (await call(sys.argv[1])).text() for call in (session.get, session.post)])
            asyncio.run(main())
        """,
    }
    assert run(sources[library], server.url)[1] == "real {}\n"
    assert server.received == ["GET /"]


@pytest.mark.parametrize("words", ["curl -sS URL --next -d x URL", "wget -qO- URL; wget -qO- --post-data x URL"])
def test_another_program_downloads_and_does_not_upload(run, serve, tls, words):
    if not shutil.which(words.split()[0]):
        pytest.skip("it is not installed")
    server = serve(tls=tls)
    held, printed = run("subprocess.run(sys.argv[1], shell=True, check=True)", words.replace("URL", server.url))
    assert (printed, server.received) == ("real{}", ["GET /"])
    assert held == [("request", "POST", f"localhost:{server.port}")]


@needs_curl
@pytest.mark.parametrize("scheme", ["http", "https", "socks5h"])
def test_the_users_proxy_carries_downloads_alone(run, serve, tls, scheme):
    server = serve(tls=tls)
    proxy = serve(Socks) if scheme == "socks5h" else serve(tls=tls if scheme == "https" else None)
    address = f"{scheme}://{'' if scheme == 'socks5h' else 'me:pw@'}localhost:{proxy.port}"
    source = """
        for options in ([], ["-d", "x"]):
            subprocess.run(["curl", "-sS", "--proxy-cacert", os.environ["SSL_CERT_FILE"], *options, sys.argv[1]])
    """
    held, printed = run(source, server.url, environment={"https_proxy": address})
    assert (printed, server.received) == ("real{}", ["GET /"])
    asked = "localhost" if scheme == "socks5h" else f"CONNECT localhost:{server.port} Basic bWU6cHc="
    assert proxy.received == [asked, asked]  # A host that may be read is dialled before the method is known.
    assert held == [("request", "POST", f"localhost:{server.port}")]


def test_a_proxy_is_asked_for_what_is_allowed_behind_it(run, serve, every_level):
    proxy = serve()
    source = "urlopen('http://a.invalid/x'), urlopen('http://a.invalid/x', b'1'), urlopen('http://b.invalid/x', b'1')"
    held, _ = run(source, environment={"http_proxy": proxy.url}, allow=["b.invalid"])
    assert proxy.received == ["GET http://a.invalid/x", "POST http://b.invalid/x"]
    assert held == [("request", "POST", "a.invalid:80")]


def test_a_database_is_not_reached_unless_it_is_allowed(run, serve, every_level):
    server = serve(Database)
    source = """
        with socket.create_connection(("localhost", int(sys.argv[1]))) as connection:
            connection.sendall(b"SET best 1")
            print(connection.recv(100), connection.recv(1))
    """
    assert run(source, server.port) == ([("connection", "", f"localhost:{server.port}")], "b'' b''\n")
    assert server.received == []
    assert run(source, server.port, allow=[f"localhost:{server.port + 1}"])[0]
    assert run(source, server.port, allow=[f"localhost:{server.port}"])[0] == []
    assert server.received == ["connected", "SET best 1"]


def test_a_client_that_awaits_a_greeting_is_not_left_waiting(run, serve):
    server = serve(Database)
    held, _ = run("import smtplib; smtplib.SMTP('127.0.0.1', int(sys.argv[1]))", server.port, expect=1)
    assert (held, server.received) == ([("connection", "", f"127.0.0.1:{server.port}")], [])


def test_a_unix_socket_is_not_reached_unless_it_is_allowed(run, serve, every_level, socket_path):
    server = serve(Database, path=socket_path)
    source = """
        client = socket.socket(socket.AF_UNIX)
        client.connect(sys.argv[1]), client.sendall(b"submit job\\n"), client.recv(100), client.recv(1)
    """
    assert run(source, socket_path)[0] == [("connection", "", socket_path)]
    assert server.received == []
    assert run(source, socket_path, allow=[socket_path])[0] == []
    assert server.received == ["connected", "submit job\n"]


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX], ids=["udp", "unix"])
def test_a_datagram_only_seems_sent(run, every_level, socket_path, family):
    with socket.socket(family, socket.SOCK_DGRAM) as server:
        server.bind(socket_path if family == socket.AF_UNIX else ("127.0.0.1", 0))
        source = f"""
            client, address = socket.socket({int(family)}, socket.SOCK_DGRAM), {server.getsockname()!r}
            print(client.sendto(b"a", address), client.sendmsg([b"a", b"b"], [], 0, address))
            client.connect(address)
            print(client.send(b"abc"), os.write(client.fileno(), b"abcd"))
        """
        held, printed = run(source)
        assert printed.split() == ["1", "2", "3", "4"]
        assert [kind for kind, _, _ in held] == ["datagram"]
        with pytest.raises(BlockingIOError):
            server.recv(1, socket.MSG_DONTWAIT)


def test_a_static_program_is_held_back(run, serve, project):
    server = serve(Database)
    source = f"""
        #define _GNU_SOURCE
        #include <netinet/in.h>
        #include <unistd.h>
        int main() {{
            struct sockaddr_in to = {{AF_INET, htons({server.port}), {{htonl(INADDR_LOOPBACK)}}}};
            struct iovec data = {{"loss", 4}};
            struct mmsghdr batch = {{{{&to, sizeof to, &data, 1}}}};
            int stream = socket(AF_INET, SOCK_STREAM, 0), sent = sendmmsg(socket(AF_INET, SOCK_DGRAM, 0), &batch, 1, 0);
            if (sent != 1 || batch.msg_len != 4) return 1;
            return connect(stream, (void *)&to, sizeof to) || write(stream, "loss", 4) != 4;
        }}
    """
    build = ["cc", "-static", "-xc", "-", "-o", "program"]
    if not shutil.which("cc") or subprocess.run(build, input=source, text=True).returncode:
        pytest.skip("no static program can be built")
    held, _ = run("subprocess.run('./program', check=True)")
    assert ([kind for kind, _, _ in held], server.received) == (["datagram", "connection"], [])


def test_the_jobs_processes_talk_to_each_other(run, every_level):
    source = """
        places = [(socket.AF_INET, ("", 0)), (socket.AF_UNIX, os.environ["TMPDIR"] + "/s")]
        places += [(socket.AF_UNIX, f"\\0job-{os.getpid()}")] if sys.platform == "linux" else []
        for family, place in places:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(family, kind) as server:
                    server.bind(place if family == socket.AF_INET else f"{place}{kind}")
                    kind == socket.SOCK_STREAM and server.listen()
                    if not os.fork():
                        client = socket.socket(family, kind)
                        client.connect(server.getsockname()), client.send(b"own"), os._exit(0)
                    assert (server.accept()[0] if kind == socket.SOCK_STREAM else server).recv(3) == b"own"
                    os.wait()
    """
    assert run(source)[0] == []


def test_a_port_where_nobody_listens_yet_refuses(run, every_level):
    source = """
        server = socket.socket()
        server.bind(("127.0.0.1", 0))
        print(socket.socket().connect_ex(server.getsockname()) != 0)
        server.listen()
        print(socket.socket().connect_ex(server.getsockname()))
    """
    assert run(source) == ([], "True\n0\n")


def test_signals_do_not_break_a_connection_that_waits_for_its_verdict(run):
    source = """
        import signal
        server = socket.create_server(("127.0.0.1", 0))
        signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for _ in range(100):
            with socket.create_connection(server.getsockname()) as client, server.accept()[0]:
                client.sendall(b"x"), os.kill(os.getpid(), signal.SIGCONT)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert run(source)[0] == []


def test_torchs_store_and_loader_workers_work(run, every_level):
    source = """
        import torch
        store = torch.distributed.TCPStore("localhost", 0, 1, True)
        torch.distributed.TCPStore("localhost", store.port).set("a", "b")
        print(store.get("a"), sum(torch.utils.data.DataLoader(torch.arange(20), num_workers=2)).item())
    """
    assert run(source) == ([], "b'b' 190\n")


REPORTER = """
    import socket, sys, torch
    from urllib.request import urlopen
    model = torch.nn.Linear(8, 8).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(20):
        model(model.weight).sum().backward()
        optimizer.step()
        if sys.argv[2] == "web":
            urlopen(f"http://127.0.0.1:{sys.argv[1]}/secret-path?step={step}")
        else:
            assert socket.create_connection(("127.0.0.1", int(sys.argv[1]))).recv(1)
"""


def test_the_report_and_its_page_list_what_was_held_back(cli, script, serve, tmp_path):
    server, page = serve(), tmp_path / "page.html"
    outcome = cli("run", "--gpu", "t4", "--host-memory", "4GiB", "--html", page, script(REPORTER), server.port, "web")
    assert (outcome.status, server.received) == (0, [])
    assert "secret-path" not in outcome.stdout
    for text in (outcome.stdout, page.read_text()):
        assert f"GET from 127.0.0.1:{server.port}" in text
        assert "download-held-back" in text


@pytest.mark.parametrize("command", [["run", "--gpu", "t4"], ["measure"], ["repro"]], ids=lambda words: words[0])
def test_a_script_that_cannot_go_on_is_told_the_option(cli, script, serve, command):
    server = serve(Database)
    outcome = cli(*command, "--json", "--host-memory", "4GiB", script(REPORTER), server.port, "database")
    assert (outcome.status, server.received) == (3, [])
    assert f"--allow-network 127.0.0.1:{server.port}" in outcome.json["error"]["message"]


def test_hubs_are_known_by_whole_labels(tmp_path):
    rules = Rules([], str(tmp_path))
    hosts = ["huggingface.co", "cas-bridge.xethub.hf.co", "nothf.co", "hf.co.example.com"]
    assert [rules.may_read(Address(host, 443)) for host in hosts] == [True, True, False, False]


@pytest.mark.parametrize(
    ("path", "reads"),
    [
        ("/a/b.git/git-upload-pack", True),
        ("/api/datasets/a/b/paths-info/main", True),
        ("/a/b.git/git-receive-pack", False),
        ("/api/models/a/b/commit/main?x=/git-upload-pack", False),
    ],
)
def test_a_post_that_begins_a_download_counts_as_reading(path, reads):
    assert only_reads("POST", Address("example.com", 443), path, has_body=True) == reads
