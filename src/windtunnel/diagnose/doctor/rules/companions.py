"""Packages that are compiled against torch, or that torch is compiled against."""

from dataclasses import replace

from packaging.version import Version

from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, by_the_tables, finding
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import cuda_in_tag, dotted, is_release, series
from windtunnel.diagnose.doctor.wheels import (
    COMPANIONS,
    nearest_wheel,
    own_wheel,
    pip,
    rebuild_line,
    reinstall_advice,
    supports_numpy_2,
)


def _match_torch(stack: Stack) -> Findings:
    failure = stack.seen("companion_broken")
    doubts = {name: doubt for name in COMPANIONS if (doubt := _doubt(stack, name))}
    if failure:
        reasons = "".join(f" {reason}" for reason, _ in doubts.values())
        package = failure.values["package"].lower()
        message = f"{package} does not fit this torch: {failure}.{reasons}"
        yield finding("error", "companion-mismatch", message, _fix(stack, package))
        return
    for name, (reason, certain) in doubts.items():
        # Where torch is seen to work, the companion may be unused or listed from another environment.
        certain = certain and not stack.cuda_available and not stack.passed(name)
        yield finding(by_the_tables(stack, certain=certain), "companion-mismatch", reason, _fix(stack, name))


def _doubt(stack: Stack, name: str) -> tuple[str, bool] | None:
    """Why a companion does not go with torch, and whether that is sure to break it."""
    torch, version = stack.torch, stack.packages.get(name)
    if not (torch and version and is_release(torch) and is_release(version)):
        return None
    release = tables.release(torch)
    if oldest := tables.oldest_torch_for(name, version):
        if Version(torch.public) < oldest:
            return f"{name} {version} needs torch {oldest} or newer, and this is {torch}.", True
    elif release and (wanted := _wanted(release, name)) and series(wanted) != series(version):
        return f"torch {torch} goes with {name} {wanted}, and this is {version}.", True
    elif release and stack.source == "planned" and torch.major > 1 and Version(version.public) != (wanted or version):
        return f"{name} {version} pins another patch release than torch {torch}, which goes with {wanted}.", False
    return _build_doubt(stack, name, version)


def _wanted(release: tables.Release, name: str) -> Version | None:
    """The pinned version, or for a release that pins none, the last that was pinned before it."""
    pins = [known.pins[name] for known in tables.releases() if name in known.pins and known.torch <= release.torch]
    return pins[-1] if pins else None


def _build_doubt(stack: Stack, name: str, version: Version) -> tuple[str, bool] | None:
    ours, theirs = stack.torch_cuda, cuda_in_tag(version.local)
    if ours and theirs and ours != theirs:
        return f"{name} is built for CUDA {dotted(theirs)}, and torch for {dotted(ours)}.", ours[0] != theirs[0]
    if (ours and version.local == "cpu") or (theirs and stack.accelerator == "cpu"):
        return f"Of torch {stack.torch} and {name} {version}, only one is a CUDA build.", False
    listed, release = stack.packages.get("torch"), tables.release(stack.torch)
    from_own_index = listed and cuda_in_tag(listed.local) and not (release and release.pypi_cuda == ours)
    if from_own_index and not version.local and not stack.arm and (name == "torchvision" or version.major > 0):
        return f"torch {listed} is from PyTorch's index, and {name} {version} has no tag, as if from PyPI.", False
    return None


def _fix(stack: Stack, name: str) -> str:
    if name not in COMPANIONS:
        return _rebuild(stack, name)
    if stack.torch and stack.accelerator == "cpu" and (release := tables.release(stack.torch)) and name in release.pins:
        index = "--index-url https://download.pytorch.org/whl/cpu"
        return (
            "Install the matching one:\n"
            f"{pip(stack)} install --force-reinstall --no-deps {name}=={release.pins[name]} {index}"
        )
    stack = replace(stack, requested_packages={**stack.requested_packages, name: None})
    wheel = own_wheel(stack)
    keep = "" if stack.torch else " --torch VERSION gives the set for the torch that you have."
    return f"Take them together from one index.{keep} {reinstall_advice(stack, wheel or nearest_wheel(stack))}"


def _rebuild(stack: Stack, name: str) -> str:
    return f"Install the torch that it was built for, or build it again for this one:\n{rebuild_line(stack, name)}"


def _other_extensions(stack: Stack) -> Findings:
    seen = stack.seen("extension_broken")
    explained = stack.seen("companion_broken", "flash_attn_abi")
    if seen and not explained:
        message = f"An extension was compiled against another torch than this one: {seen}."
        yield finding("error", "companion-mismatch", message, _rebuild(stack, "PACKAGE"))
    if seen := stack.seen("xformers_broken"):
        message = f"The log says {seen}: each xformers release is built for one torch and CUDA."
        yield finding("error", "companion-mismatch", message, _rebuild(stack, "xformers"))


def _numpy(stack: Stack) -> Findings:
    fix = f'Use NumPy 1, or torch 2.3 or newer (2.4.1 on Windows):\n{pip(stack)} install "numpy<2"'
    numpy, torch = stack.packages.get("numpy"), stack.torch
    old_torch = torch is not None and not supports_numpy_2(torch, stack)
    seen = stack.seen("numpy_abi") or (stack.seen("numpy_unavailable") if old_torch else None)
    if seen and torch and not old_torch:
        fix = f'Upgrade the package in the traceback, or use NumPy 1:\n{pip(stack)} install "numpy<2"'
        yield finding(
            "error",
            "numpy2-abi",
            f"The log says {seen}. This torch is ready for NumPy 2, but another package is not.",
            fix,
        )
    elif seen:
        yield finding("error", "numpy2-abi", f"The log says {seen}: a module built for NumPy 1 meets NumPy 2.", fix)
    elif torch and old_torch and numpy and numpy.major >= 2 and not stack.passed("numpy"):
        message = f"torch {torch} was built for NumPy 1, and this is {numpy}, so tensors cannot be converted."
        yield finding(
            by_the_tables(stack, certain=is_release(torch) and not stack.cuda_available), "numpy2-abi", message, fix
        )
    elif seen := stack.seen("numpy_unavailable"):
        yield finding("warning", "numpy2-abi", f"torch says {seen}: NumPy is absent, or too new for it.", fix)


def _triton(stack: Stack) -> Findings:
    release, installed = tables.release(stack.torch), stack.packages.get("triton")
    pinned = release.pins.get("triton") if release else None
    wanted = "triton-windows" if stack.platform == "windows" else f"triton=={pinned}" if pinned else "triton"
    fix = f"Install the Triton that this torch pins:\n{pip(stack)} install {wanted}"
    if seen := stack.seen("triton_missing", "triton_broken"):
        yield finding("error", "triton-mismatch", f"The log says {seen}, so torch.compile cannot work.", fix)
    elif pinned and installed and series(pinned) != series(installed) and stack.accelerator != "cpu":
        message = f"torch {stack.torch} pins triton {pinned}, and this is {installed}. torch.compile may fail."
        yield finding("warning", "triton-mismatch", message, fix)


RULES: tuple[Rule, ...] = (_match_torch, _other_extensions, _numpy, _triton)
