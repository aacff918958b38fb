import json
from pathlib import Path

import pytest

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import load_gpu_file

CARD = {"format": 1, "name": "RTX 3060", "compute_capability": "8.6", "memory_gb": 12}


@pytest.fixture
def card_file(tmp_path):
    def write(encoding="utf-8", **changes):
        path = tmp_path / "card.json"
        path.write_text(json.dumps(CARD | changes, indent=2).replace("\n", "\r\n"), encoding=encoding)
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_describes_a_card(card_file, encoding):
    gpu = load_gpu_file(card_file(encoding, capacity_mib=11931, bandwidth_gb_per_second=360, tflops={"BF16": 25.5}))
    assert (gpu.id, gpu.compute_capability, gpu.capacity_bytes) == ("rtx-3060", (8, 6), 11931 * 2**20)
    assert (gpu.capacity_is_measured, gpu.bandwidth_bytes_per_second, gpu.tflops["bf16"]) == (True, 360e9, 25.5)


def test_what_is_left_out_follows_from_the_size_and_the_capability(card_file, cli):
    gpu = load_gpu_file(card_file(compute_capability=7.5))
    assert (gpu.capacity_is_measured, gpu.tflops) == (False, dict.fromkeys(["fp64", "fp32", "fp16", "int8"]))
    assert "98% of 12 GiB" in cli("gpus", "--gpu-file", card_file()).stdout


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"format": 2, "new": 1}, "format 2"),
        ({"memory": 12}, "unknown field `memory`"),
        ({"memory_gb": None}, "needs `capacity_mib`"),
        ({"memory_gb": 12e9}, "memory_gb"),
        ({"compute_capability": "Ampere"}, "compute_capability"),
        ({"tflops": {"half": 1}}, "'half'"),
        ({"name": "x" * 70_000}, "limit"),
    ],
)
def test_a_faulty_file_names_its_fault(card_file, changes, said):
    with pytest.raises(InputError, match=said):
        load_gpu_file(card_file(**changes))


def test_a_file_of_the_released_format_still_opens():
    gpu = load_gpu_file(Path(__file__).with_name("format-1.json"))
    assert (gpu.name, gpu.capacity_bytes, gpu.sm_count) == ("NVIDIA GeForce RTX 3060", 11931 * 2**20, 28)
    assert gpu.tflops == {"fp64": None, "fp32": 12.7, "tf32": 12.7, "fp16": 25.5, "bf16": 25.5, "int8": None}
