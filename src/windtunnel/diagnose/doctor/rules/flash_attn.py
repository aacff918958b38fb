"""The flash-attn package, which is not the flash backend that is built into torch."""

import re

from windtunnel.diagnose.doctor.rules.common import Findings, Rule, by_the_tables, finding
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import dotted, is_release, pair, series
from windtunnel.diagnose.doctor.wheels import pip

_OLDEST_CARD = (8, 0)
# Sources: Dao-AILab/flash-attention issues 1644 and 1717.
_NEW_ABI_SINCE = (2, 7)
_FIRST_NEW_ABI_BUILD = ((2, 6), (12, 6))
_NEEDS_NEW_ABI_SINCE = (2, 8)
_LAST_FOR_OLD_ABI = "2.7.4.post1"
_REINSTALL = "--force-reinstall --no-deps --no-cache-dir --no-build-isolation"
_WHEEL_TAG = re.compile(r"cu(?P<cuda>1\d)\d?torch(?P<torch>\d+\.\d+)[\d.]*cxx11abi(?P<abi>true|false)")


def _uses_new_abi(stack: Stack) -> bool | None:
    """Whether torch was built with the C++11 ABI. conda-forge's and vendors' builds differ, so only pip's are told."""
    torch = stack.torch
    if stack.cxx11_abi is not None or not (torch and is_release(torch) and stack.torch_cuda):
        return stack.cxx11_abi
    return series(torch) >= _NEW_ABI_SINCE or (series(torch), stack.torch_cuda) == _FIRST_NEW_ABI_BUILD


def _built_for_this_torch(stack: Stack) -> Findings:
    doubt, certain = _doubt(stack)
    if seen := stack.seen("flash_attn_abi"):
        message = f"flash-attn was built for another torch or C++ ABI: {seen}. {doubt or ''}"
        yield finding("error", "flash-attn-abi", message.rstrip(), _fix(stack))
    elif doubt and not stack.passed("flash_attn"):
        yield finding(by_the_tables(stack, certain=certain), "flash-attn-abi", doubt, _fix(stack))


def _doubt(stack: Stack) -> tuple[str | None, bool]:
    version, torch, new_abi = stack.packages.get("flash-attn"), stack.torch, _uses_new_abi(stack)
    if not version or not torch:
        return None, False
    if tag := _WHEEL_TAG.search(version.local or ""):
        wheel = f"The flash-attn wheel {version}"
        if stack.torch_cuda and int(tag["cuda"]) != stack.torch_cuda[0]:
            return f"{wheel} is for CUDA {tag['cuda']}, and torch for {dotted(stack.torch_cuda)}.", False
        if new_abi is not None and new_abi != (tag["abi"] == "true"):
            return f"{wheel} has the wrong C++ ABI: this torch needs cxx11abi{str(new_abi).upper()}.", True
        if pair(tag["torch"]) != series(torch):  # Neighbouring releases sometimes share every symbol that it uses.
            return f"{wheel} is for torch {tag['torch']}, and this is {torch}.", False
    if new_abi is False and series(version) >= _NEEDS_NEW_ABI_SINCE:
        return f"Prebuilt flash-attn {version.public} is reported to need the C++11 ABI, which this torch lacks.", False
    return None, False


def build_line(stack: Stack) -> str:
    return f"FLASH_ATTENTION_FORCE_BUILD=TRUE {pip(stack)} install {_REINSTALL} flash-attn"


def _fix(stack: Stack) -> str:
    seen = stack.seen("flash_attn_abi")
    wants_new_abi = seen and "cxx11" in seen.values.get("symbol", "")
    if wants_new_abi and not _uses_new_abi(stack):
        return (
            "It wants the C++11 ABI. Use torch 2.7 or newer, or the last release for the old ABI:\n"
            f"{pip(stack)} install {_REINSTALL} flash-attn=={_LAST_FOR_OLD_ABI}"
        )
    return f"Build it against this torch, which needs nvcc and can take an hour:\n{build_line(stack)}"


def _supports_card(stack: Stack) -> Findings:
    fix = (
        'Use torch\'s own attention (attn_implementation="sdpa") in fp16, and remove the package:\n'
        f"{pip(stack)} uninstall -y flash-attn"
    )
    need = f"flash-attn 2 needs compute capability {dotted(_OLDEST_CARD)} or newer"
    old = [device for device in stack.devices.values() if device.capability and device.capability < _OLDEST_CARD]
    card = f", and {old[0].name} has {dotted(old[0].capability or (0, 0))}" if old else ""
    version = stack.packages.get("flash-attn")
    wanted = version.major >= 2 if version else "flash-attn" in stack.requested_packages
    if seen := stack.seen("flash_attn_gpu"):
        yield finding("error", "flash-attn-unsupported-gpu", f"The log says {seen}: {need}{card}.", fix)
    elif (wanted and old) or stack.seen("flash_attn_skipped"):
        message = f"{need}{card}. It installs and imports, but fails if it is called."
        yield finding("error" if stack.source == "planned" else "warning", "flash-attn-unsupported-gpu", message, fix)


RULES: tuple[Rule, ...] = (_built_for_this_torch, _supports_card)
