"""Whether torch has code for the card."""

from typing import Literal

from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.architecture import how_it_runs, toolkit_targets
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, by_the_tables, finding
from windtunnel.diagnose.doctor.stack import QUERY_GPU, Stack
from windtunnel.diagnose.doctor.versions import Pair, cuda_in_tag, dotted, is_release, packed, pair
from windtunnel.diagnose.doctor.wheels import nearest_wheel, own_wheel, rebuild_line, reinstall_advice

_OLDEST_IN_ANY_WHEEL = (3, 5)
# Some releases complain of these, although they run the code for sm_86 and sm_120.
_WRONGLY_REFUSED = {(8, 9), (12, 1)}
Support = Literal["native", "ptx", "missing", "probably-missing", "unknown"]


def support(stack: Stack, capability: Pair) -> tuple[Support, str]:
    """How torch runs on a card, with the evidence: its own word, else the tables, else what its CUDA can target."""
    if stack.architectures:
        runs = how_it_runs(capability, stack.architectures, stack.torch_cuda)
        return runs or "missing", f"torch has code for {' '.join(stack.architectures)}"
    if span := stack.seen("capability_range"):
        low, high = pair(span.values["low"]), pair(span.values["high"])
        fits = low <= capability and capability[0] <= high[0]
        return "native" if fits else "missing", f"torch supports {dotted(low)} to {dotted(high)}"
    if capability < _OLDEST_IN_ANY_WHEEL and stack.torch:
        return "missing", f"no published torch has code for a card below {dotted(_OLDEST_IN_ANY_WHEEL)}"
    # conda-forge and vendors build the same versions for other lists of cards.
    official = stack.source == "planned" or cuda_in_tag(str(stack.torch)) is not None
    missing: Support = "missing" if official else "probably-missing"
    wheel = None if stack.arm else own_wheel(stack)
    if wheel and wheel.build.architectures:
        listed = (stack.platform == "windows" and wheel.build.windows_architectures) or wheel.build.architectures
        if runs := how_it_runs(capability, listed, stack.torch_cuda):
            return runs, f"{wheel} has code for {' '.join(listed)}"
        if toolkit_targets(wheel.build.cuda, capability) is False or wheel.build.cuda == wheel.release.pypi_cuda:
            missing = "missing"
        return missing, f"{wheel} has code for {' '.join(listed)}"
    if stack.torch_cuda and toolkit_targets(stack.torch_cuda, capability) is False:
        # Only a build from source may carry PTX that bridges the gap.
        missing = "missing" if stack.torch and is_release(stack.torch) else missing
        return missing, f"torch's CUDA {dotted(stack.torch_cuda)} cannot compile for it"
    return "unknown", ""


def _has_code_for_card(stack: Stack) -> Findings:
    if stack.accelerator in ("cpu", "other"):
        return
    failure = stack.seen("no_kernel_image")
    verdicts = {capability: support(stack, capability) for capability in stack.capabilities}
    lacking = {found: why for found, (how, why) in verdicts.items() if how in ("missing", "probably-missing")}
    complaint = stack.seen("gpu_refused", "gpu_too_old", "no_kernels_for_gpu")
    for capability, why in lacking.items():
        # A weak card beside a good one often only drives the display.
        certain = verdicts[capability][0] == "missing" and len(lacking) == len(verdicts) and not stack.passed("matmul")
        severity = "error" if failure or complaint else by_the_tables(stack, certain=certain)
        yield finding(severity, "arch-missing", f"{_card(stack, capability)}, and {why}.", _fix(stack))
    if lacking:
        return
    covered = bool(verdicts) and all(how == "native" for how, _ in verdicts.values())
    if failure and covered:
        capabilities = ";".join(map(dotted, verdicts))
        message = f"CUDA says {failure}. torch has code for this card, so the kernel is an extension's."
        command = f'TORCH_CUDA_ARCH_LIST="{capabilities}" {rebuild_line(stack, "PACKAGE")}'
        fix = f"Rebuild the extension in the traceback:\n{command}"
        yield finding("error", "arch-missing", message, fix)
    elif failure or (complaint and not covered and not _WRONGLY_REFUSED & set(verdicts)):
        cards = "".join(f" {_card(stack, capability)}." for capability in verdicts)
        runs_from_ptx = not failure and any(how == "ptx" for how, _ in verdicts.values())
        message = f"The log says {failure or complaint}: torch or an extension has no machine code for the card.{cards}"
        yield finding("warning" if runs_from_ptx else "error", "arch-missing", message, _fix(stack))
    else:
        for capability in (found for found, (how, _) in verdicts.items() if how == "ptx"):
            message = f"{_card(stack, capability)}. torch runs on it from PTX, compiled slowly at first use."
            yield finding("info", "arch-from-ptx", message)


def _card(stack: Stack, capability: Pair) -> str:
    name = next(device.name for device in stack.devices.values() if device.capability == capability)
    return f"The card is sm_{packed(capability)}" if name.startswith("sm_") else f"{name} is sm_{packed(capability)}"


def _fix(stack: Stack) -> str:
    if not stack.capabilities:
        return f"Find the card's compute capability, then ask for a wheel:\n{QUERY_GPU}\nwindtunnel doctor --gpu sm_NN"
    if stack.arm:
        return "The tables cover x86-64 only. On a Jetson, take torch from NVIDIA's JetPack index."
    if wheel := nearest_wheel(stack):
        return reinstall_advice(stack, wheel)
    if wheel := nearest_wheel(stack, any_driver=True):
        return (
            f"Update the driver to {tables.oldest_driver(wheel.build.cuda)} or newer first. "
            f"{reinstall_advice(stack, wheel)}"
        )
    return (
        'No wheel in the tables has code for this card. Use another card, or the CPU:\nexport CUDA_VISIBLE_DEVICES=""'
    )


RULES: tuple[Rule, ...] = (_has_code_for_card,)
