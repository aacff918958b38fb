"""Advice about CUDA stacks that users will have read, and what holds instead."""

import pytest


def test_torch_2_2_has_no_build_for_cuda_12_4(doctor):
    result = doctor("--torch", "2.2.0", "--cuda", "12.4")
    assert (result.status, result.errors) == (1, ["no-such-build"])
    assert "only for 11.8, 12.1" in result.finding("no-such-build")["message"]
    assert "from torch 2.4.0" in result.finding("no-such-build")["message"]


@pytest.mark.parametrize(("driver", "status"), [("535", 0), ("525.60.13", 0), ("525.60.11", 1), ("520.61.05", 1)])
def test_cuda_12_4_runs_on_any_driver_of_cuda_12(doctor, driver, status):
    assert doctor("--torch", "2.5.1", "--cuda", "12.4", "--driver", driver).status == status


@pytest.mark.parametrize(("driver", "errors"), [("528.33", []), ("526.98", ["driver-too-old"])])
def test_windows_has_its_own_floor(paste, collect_env, driver, errors):
    text = collect_env(system="Microsoft Windows 11 Pro", platform="Windows-10", driver=driver, available="")
    assert paste(text.replace("A100-SXM4-80GB", "GeForce RTX 3090")).errors == errors


@pytest.mark.parametrize(("nvcc", "severity"), [("12.1.105", "info"), ("11.8.89", "warning")])
def test_the_systems_cuda_need_not_match_torchs(paste, collect_env, nvcc, severity):
    result = paste(collect_env(nvcc=nvcc))
    assert (result.status, result.finding("nvcc-mismatch")["severity"]) == (0, severity)


def test_the_runtime_and_cudnn_lines_of_collect_env_are_the_systems(paste, collect_env):
    stack = paste(collect_env(nvcc="11.8.89")).stack
    assert (stack["nvcc"], stack["torch_cuda"], stack["cudnn"]) == ("11.8", "12.4", "9.1.0.70")


def test_flash_attention_needs_no_cudnn_9(doctor):
    result = doctor("--gpu", "a100", "--torch", "2.3.1")
    assert result.stack["cudnn"].startswith("8.")
    assert result.offer("flash-attention")["available"] is True
    assert result.offer("cudnn-attention")["available"] is False


def test_sdp_kernel_gives_way_to_sdpa_kernel(paste):
    result = paste("FutureWarning: `torch.backends.cuda.sdp_kernel()` is deprecated. In the future")
    assert "torch.nn.attention.sdpa_kernel" in result.finding("sdp-kernel-deprecated")["fix"]


def test_the_cudnn9_image_of_cuda_12_4_0_does_not_exist(doctor):
    result = doctor("--image", "nvidia/cuda:12.4.0-cudnn9-devel-ubuntu22.04")
    assert result.errors == ["no-such-image"]
    assert result.finding("no-such-image")["fix"].endswith("nvidia/cuda:12.4.1-cudnn-devel-ubuntu22.04")
    assert doctor("--image", "nvidia/cuda:12.3.2-cudnn9-devel-ubuntu22.04").alarms == []


def test_nccl_comes_with_the_wheel(doctor):
    result = doctor("--torch", "2.5.1", "--cuda", "12.4")
    assert (result.stack["nccl"], result.report["plan"]["toolkit_needed"]) == ("2.21.5", False)


@pytest.mark.parametrize(
    ("torch", "companion", "errors"),
    [
        ("2.13.0", "torchaudio==2.11.0", []),
        ("2.16.0", "torchvision==0.29.1", []),
        ("2.10.0", "torchaudio==2.11.0", ["companion-mismatch"]),
        ("2.13.0", "torchaudio==2.9.0", ["companion-mismatch"]),
        ("2.13.0", "torchvision==0.29.1", ["companion-mismatch"]),
        ("2.5.1", "torchvision==0.19.1", ["companion-mismatch"]),
    ],
)
def test_only_older_companions_must_match_exactly(paste, torch, companion, errors):
    assert paste(f"torch=={torch}\n{companion}\n").alarms == errors


def test_code_for_sm_86_runs_on_sm_89(paste, collect_env):
    assert paste(collect_env(gpus=["NVIDIA GeForce RTX 4090"])).alarms == []


def test_ptx_compiles_forward(paste, collect_env):
    result = paste(collect_env(gpus=["NVIDIA B200"], torch="2.5.0a0+git1") + "['sm_80', 'sm_90', 'compute_90']")
    assert (result.alarms, result.codes("info")) == ([], ["arch-from-ptx"])


@pytest.mark.parametrize("gpu", ["v100", "gtx-1080-ti"])
def test_torch_2_14_is_the_last_for_cuda_12_pascal_and_volta(doctor, gpu):
    plan = doctor("--gpu", gpu).report["plan"]
    assert (plan["torch"], plan["cuda"]) == ("2.14.1", "12.6")
    assert doctor("--gpu", gpu, "--torch", "2.15").errors == ["arch-missing"]
    assert doctor("--torch", "2.15", "--cuda", "12.6").errors == ["no-such-build"]


def test_cuda_available_overrules_the_driver_table(paste, collect_env):
    result = paste(collect_env(driver="470.182.03"))
    assert (result.alarms, result.codes("info")) == ([], ["driver-forward-compatibility"])


def test_cuda_available_does_not_overrule_the_architecture(paste, collect_env):
    assert paste(collect_env(gpus=["NVIDIA GeForce RTX 5090"], driver="575.51.03")).errors == ["arch-missing"]


@pytest.mark.parametrize(("gpu", "available"), [("a100", True), ("v100", False), ("t4", False)])
def test_the_a100_has_bf16(doctor, gpu, available):
    assert doctor("--gpu", gpu).offer("bf16")["available"] is available


@pytest.mark.parametrize(("torch", "switch"), [("2.8", "allow_tf32"), ("2.9", "fp32_precision")])
def test_tf32_is_off_for_matmuls_until_switched_on(doctor, torch, switch):
    assert switch in doctor("--gpu", "a100", "--torch", torch).offer("tf32")["reason"]
