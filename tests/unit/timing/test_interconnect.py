import pytest

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import find_gpu
from windtunnel.core.hardware.links import parse_interconnect


@pytest.mark.parametrize(
    ("text", "gpu", "node", "network"),
    [
        (None, "h100", "nvlink", "ib-ndr"),
        (None, "a100", "nvlink", "ib-hdr"),
        (None, "a40", "pcie4", "ethernet"),
        ("PCIe", "h100", "pcie5", "ib-ndr"),
        ("PCIe Gen 4", "h100", "pcie4", "ib-ndr"),
        ("pcie 3.0, EFA", "h100", "pcie3", "efa"),
        (" NVLink + InfiniBand HDR ", "a40", "nvlink", "ib-hdr"),
        ("nvlink", "l4", "pcie4", "ethernet"),
    ],
)
def test_a_card_fills_in_the_links_that_are_not_named(text, gpu, node, network):
    interconnect, card = parse_interconnect(text), find_gpu(gpu)
    assert (interconnect.node_link(card).name, interconnect.network_link(card).name) == (node, network)


@pytest.mark.parametrize("text", ["100Gb/s", "100 Gbps", "100gbps", "100GbE", "12,5 GB/s", "12.5GB/s", "0.1 Tbit/s"])
def test_a_rate_is_read_as_people_type_it(text):
    assert parse_interconnect(text).network.bytes_per_second == pytest.approx(12.5e9)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "does not know"),
        ("wifi", "does not know"),
        ("400", "does not know"),
        ("-5Gb/s", "does not know"),
        ("0Gb/s", "takes a rate from"),
        ("1,600 Gb/s", "ambiguous"),
        ("100GBPS", "bits or bytes"),
        ("pcie+nvlink", "names more"),
        ("9" * 10_000, "does not know"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_gets_a_message_that_names_the_option(text, words):
    with pytest.raises(InputError, match=f"--interconnect.*{words}"):
        parse_interconnect(text)
