"""What can be upgraded on this driver, what needs a newer one, and the commands for each."""

from dataclasses import replace

from packaging.version import Version

from windtunnel.core.results.doctor import Upgrade
from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.offers import offers
from windtunnel.diagnose.doctor.rules.driver import update_driver
from windtunnel.diagnose.doctor.rules.flash_attn import build_line
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.toolkit import toolkit_steps
from windtunnel.diagnose.doctor.versions import dotted, series
from windtunnel.diagnose.doctor.wheels import Wheel, best_wheel, driver_runs, install_line

_BUILT_FOR_ONE_TORCH = ("flash-attn", "xformers", "vllm")


def upgrades(stack: Stack) -> list[Upgrade]:
    """The newest wheel on this driver and on each later generation, where it adds a release series or a feature."""
    have = {offer.feature for offer in offers(stack) if offer.available is not False}
    found: list[Upgrade] = []
    if not have or not stack.torch or stack.arm:
        return found
    reached = Version(stack.torch.base_version)
    for wheel in filter(None, map(best_wheel, [stack, *_on_later_drivers(stack)])):
        offered = [offer.feature for offer in offers(_with(stack, wheel)) if offer.available]
        unlocks = [feature for feature in offered if feature not in have]
        if wheel.release.torch >= reached and (unlocks or wheel.build.series > series(reached)):
            have.update(unlocks)
            reached = wheel.release.torch
            found.append(_upgrade(stack, wheel, unlocks))
    return found


def _on_later_drivers(stack: Stack) -> list[Stack]:
    """The stack on the oldest driver for each major version of CUDA that it cannot run."""
    beyond = [build.cuda for build in tables.builds() if driver_runs(stack, build.cuda) is False]
    floors = {tables.oldest_driver(cuda, windows=stack.has_windows_driver) for cuda in beyond}
    return [replace(stack, driver=floor, driver_cuda=None) for floor in sorted(filter(None, floors))]


def _with(stack: Stack, wheel: Wheel) -> Stack:
    machine = Stack("planned", platform=stack.platform, python=stack.python, devices=stack.devices)
    return replace(machine, torch=wheel.release.torch, torch_cuda=wheel.build.cuda, accelerator="cuda")


def _upgrade(stack: Stack, wheel: Wheel, unlocks: list[str]) -> Upgrade:
    cuda, runs = wheel.build.cuda, driver_runs(stack, wheel.build.cuda)
    floor = None if runs else tables.oldest_driver(cuda, windows=stack.has_windows_driver)
    extensions = [name for name in _BUILT_FOR_ONE_TORCH if name in stack.packages]
    # A build only warns of another minor version.
    toolkit = [] if stack.nvcc and stack.nvcc[0] == cuda[0] else toolkit_steps(stack, cuda)
    return Upgrade(
        torch=str(wheel.release.torch),
        cuda=dotted(cuda),
        python_range=wheel.pythons,
        needs_driver=floor,
        driver_fix=update_driver(stack, floor) if runs is False else None,
        unlocks=unlocks,
        install=install_line(stack, wheel),
        extensions=extensions,
        extension_steps=[*toolkit, build_line(stack)] if "flash-attn" in extensions else [],
    )
