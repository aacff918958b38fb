"""The driver against the wheel, the card and its own libraries."""

from windtunnel.core.results.common import Finding
from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, by_the_tables, finding
from windtunnel.diagnose.doctor.stack import Stack, Symptom
from windtunnel.diagnose.doctor.versions import Pair, dotted, driver_is_older
from windtunnel.diagnose.doctor.wheels import driver_runs, nearest_wheel, newest_cuda, reinstall_advice

_WSL_FIX = (
    'Put the Windows driver\'s folder on the search path:\nexport LD_LIBRARY_PATH="/usr/lib/wsl/lib:$LD_LIBRARY_PATH"'
)
INSTALL_DRIVER = (
    "Install NVIDIA's driver and reboot, or start the container with --gpus all. On Ubuntu:\n"
    "sudo ubuntu-drivers install"
)


def describe_driver(stack: Stack) -> str:
    if stack.driver:
        return f"driver {stack.driver}"
    return f"a driver of CUDA {dotted(stack.driver_cuda)}" if stack.driver_cuda else "the driver"


def update_driver(stack: Stack, version: str | None) -> str:
    wanted = f"{version} or newer" if version else "a current one"
    if stack.has_windows_driver:
        return f"Update the Windows driver to {wanted}, from nvidia.com/drivers."
    return f"Update the host's driver to {wanted}, and reboot. On Ubuntu:\nsudo ubuntu-drivers install"


def _too_old_for_wheel(stack: Stack) -> Findings:
    refusal = stack.seen("driver_too_old", "driver_insufficient")
    if stack.torch_cuda and driver_runs(stack, stack.torch_cuda) is False:
        yield _below_floor(stack, stack.torch_cuda, refusal)
    elif refusal:
        can_choose = stack.torch_cuda is None and stack.driver_cuda
        fix = _either_side(stack, None) if can_choose else update_driver(stack, None)
        yield finding("error", "driver-too-old", f"CUDA says {refusal}.", fix)
    elif stack.torch_cuda and not stack.seen("ptx_too_new"):
        yield from _minor_version_note(stack, stack.torch_cuda)


def _below_floor(stack: Stack, cuda: Pair, refusal: Symptom | None) -> Finding:
    floor = tables.oldest_driver(cuda, windows=stack.has_windows_driver)
    needed = f"driver {floor} or newer" if floor else "a newer driver"
    gap = f"torch is built for CUDA {dotted(cuda)}, which needs {needed}, and this is {describe_driver(stack)}."
    if refusal:
        return finding("error", "driver-too-old", f"CUDA says {refusal}. {gap}", _either_side(stack, floor))
    if stack.cuda_available:
        message = f"{gap} CUDA starts all the same, so forward-compatibility libraries must be in use."
        return finding("info", "driver-forward-compatibility", message)
    # On a data-centre card, a container's compatibility libraries can bridge the gap unseen.
    may_be_bridged = stack.source == "paste" and stack.cuda_available is None and stack.driver_cuda is None
    severity = by_the_tables(stack, certain=stack.has_geforce or not may_be_bridged)
    return finding(severity, "driver-too-old", gap, _either_side(stack, floor))


def _minor_version_note(stack: Stack, cuda: Pair) -> Findings:
    known = newest_cuda(stack)
    bundled = tables.bundled_driver(cuda, windows=stack.has_windows_driver)
    if known and bundled and known[0] == cuda[0] >= 11 and known < cuda:
        message = (
            f"CUDA {dotted(cuda)} runs on {describe_driver(stack)} by minor-version compatibility. "
            f"Only PTX from that toolkit, which some extensions ship, needs driver {bundled}."
        )
        yield finding("info", "driver-minor-compatibility", message)


def _either_side(stack: Stack, floor: str | None) -> str:
    wheel = nearest_wheel(stack)
    if wheel is None:
        return update_driver(stack, floor)
    target = f" to {floor} or newer" if floor else ""
    return f"Update the driver{target}, or change the wheel. {reinstall_advice(stack, wheel)}"


def _too_old_for_other_code(stack: Stack) -> Findings:
    if seen := stack.seen("ptx_too_new"):
        cuda = max(filter(None, (stack.torch_cuda, stack.nvcc)), default=None)
        message = f"CUDA says {seen}: code was built by a toolkit newer than {describe_driver(stack)} can compile."
        yield finding("error", "driver-too-old", message, update_driver(stack, cuda and tables.bundled_driver(cuda)))
    if (seen := stack.seen("forward_compatibility")) and not stack.seen("driver_mismatch"):
        message = (
            f"CUDA says {seen}: its libcuda is newer than the loaded driver, and this card cannot bridge that. "
            "The cause is an image with a newer CUDA than the host's driver, or a driver update without a reboot."
        )
        fix = (
            "Reboot if the driver was just updated. Else update the host's driver, or run in the image:\n"
            "apt-get remove 'cuda-compat-*'"
        )
        yield finding("error", "driver-too-old", message, fix)


def _suits_card(stack: Stack) -> Findings:
    """Only for a plan: a driver that is seen to list a card evidently supports it."""
    if stack.source != "planned":
        return
    for known in filter(None, map(tables.architecture, stack.capabilities)):
        cards = f"{known.family} cards of compute capability {dotted(known.capability)}"
        first = (tables.bundled_driver(known.first_cuda) or "").partition(".")[0]
        if not stack.driver:
            if known.last_driver:
                yield finding("info", "driver-too-new", f"Drivers after branch {known.last_driver} drop {cards}.")
        elif first and driver_is_older(stack.driver, first):
            message = f"{cards} need driver {first} or newer, and this is {stack.driver}."
            yield finding("error", "driver-too-old", message, update_driver(stack, first))
        elif known.last_driver and driver_is_older(known.last_driver, stack.driver):
            message = f"Branch {known.last_driver} is the last to support {cards}, and this is {stack.driver}."
            fix = f"Use that branch. On Ubuntu:\nsudo apt install nvidia-driver-{known.last_driver}"
            yield finding("error", "driver-too-new", message, fix)


def _halves_disagree(stack: Stack) -> Findings:
    if seen := stack.seen("driver_mismatch"):
        message = (
            f"The driver says {seen}: the loaded kernel module and the driver's libraries differ, as after an update."
        )
        fix = (
            "Reboot. If it stays, two driver versions are installed, or a container's /usr/local/cuda/compat is on "
            "LD_LIBRARY_PATH and is older than the host's driver.\nsudo reboot"
        )
        yield finding("error", "driver-library-mismatch", message, fix)


def _absent(stack: Stack) -> Findings:
    library = stack.seen("no_libcuda_link", "no_libcuda")
    if library and stack.wsl:
        message = f"The loader says {library}. Under WSL that library lies in /usr/lib/wsl/lib, off the search path."
        yield finding("error", "wsl-libcuda-not-found", message, _WSL_FIX)
    elif link := stack.seen("no_libcuda_link"):
        message = f"The loader says {link}. cuDNN 8 and Triton want that name, without a version."
        fix = (
            "Add the link beside libcuda.so.1:\n"
            'sudo ln -s libcuda.so.1 "$(dirname "$(ldconfig -p | grep -om1 \'/.*libcuda.so.1\')")/libcuda.so"'
        )
        if stack.wsl is None:
            yield finding(
                "warning",
                "wsl-libcuda-not-found",
                "If this is WSL, libcuda.so is there, but off the search path.",
                _WSL_FIX,
            )
        yield finding("error", "libcuda-not-found", message, fix)
    elif seen := stack.seen("no_driver", "no_libcuda"):
        if stack.has_nvidia_hardware is False:
            message = "No NVIDIA GPU or driver was found, so nothing here can use CUDA."
            yield finding("warning", "no-driver", message, "Nothing to mend. A rehearsal needs no GPU.")
        elif stack.wsl:
            message = f"No driver answers: {seen}. WSL uses the Windows driver; never install a Linux one in it."
            yield finding("error", "wsl-libcuda-not-found", message, _WSL_FIX)
        elif not stack.cuda_available and not stack.seen("driver_mismatch"):
            yield finding("error", "no-driver", f"No NVIDIA driver answers: {seen}.", INSTALL_DRIVER)


RULES: tuple[Rule, ...] = (_halves_disagree, _absent, _too_old_for_wheel, _too_old_for_other_code, _suits_card)
