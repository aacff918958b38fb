import pytest

from windtunnel.core.errors import InputError
from windtunnel.core.units.hosts import parse_endpoint


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("localhost", ("localhost", None)),
        (" Tracker.Example.:443 ", ("tracker.example", 443)),
        ("my_db:5432", ("my_db", 5432)),
        ("bücher.example", ("xn--bcher-kva.example", None)),
        ("127.0.0.1:5000", ("127.0.0.1", 5000)),
        ("0:0::1", ("::1", None)),
        ("[::1]:5000", ("::1", 5000)),
    ],
)
def test_a_host_is_read_in_one_spelling(text, endpoint):
    assert parse_endpoint(text) == endpoint


@pytest.mark.parametrize(
    "text", ["", ":80", "5000", "1.2.3", "a.example,b.example", "*.example", "a/b", "[a]", "a:1:2"]
)
def test_what_is_not_one_host_is_refused(text):
    with pytest.raises(InputError, match="is not one host"):
        parse_endpoint(text)


@pytest.mark.parametrize("port", ["", "0", "65536", "http", "-1", "²"])
def test_a_port_is_a_number_in_range(port):
    with pytest.raises(InputError, match="from 1 to 65535"):
        parse_endpoint(f"localhost:{port}")


@pytest.mark.parametrize("command", ["run", "measure", "repro"])
def test_a_url_is_refused_by_its_host_without_its_password(cli, script, command):
    outcome = cli(command, "--allow-network=localhost", "--allow-network=https://me:pw@db.example:8/x", script("pass"))
    assert outcome.status == 2
    assert "--allow-network" in outcome.stderr and "db.example:8." in outcome.stderr and "pw" not in outcome.stderr
