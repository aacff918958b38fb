"""Multi-Instance GPU."""

from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import driver_is_older

_NEW_NAMES_SINCE_DRIVER = "470"


def _has_instances(stack: Stack) -> Findings:
    enabled = [index for index, device in stack.devices.items() if device.mig_enabled]
    none_listed = stack.mig_instances == 0
    if stack.mig_instances or not (enabled or none_listed) or (stack.cuda_available and not none_listed):
        return
    index = enabled[0] if enabled else 0
    fix = (
        "Create an instance (profile 0 is the whole card), or turn MIG off:"
        f"\nsudo nvidia-smi mig -i {index} -cgi 0 -C  # or: sudo nvidia-smi -i {index} -mig 0"
    )
    where = f"MIG is on for GPU {', '.join(map(str, enabled))}" if enabled else "MIG is on"
    if not none_listed:
        message = f"{where}, and no instance is shown. If `nvidia-smi -L` lists none, CUDA cannot use such a card."
        yield finding("warning", "mig-no-instance", message, fix)
        return
    nothing_usable = len(enabled) == len(stack.devices) or stack.cuda_available is False or stack.seen("no_device")
    message = f"{where}, and there is no instance. CUDA cannot use such a card."
    yield finding("error" if nothing_usable else "warning", "mig-no-instance", message, fix)


def _name_format(stack: Stack) -> Findings:
    name = stack.seen("old_mig_name")
    old_driver = stack.driver and driver_is_older(stack.driver, _NEW_NAMES_SINCE_DRIVER)
    if not name or stack.mig_names_are_old or old_driver:
        return
    failed = stack.seen("unknown_device", "no_device") or stack.cuda_available is False
    message = f"{name} is the old way to name an instance. From driver {_NEW_NAMES_SINCE_DRIVER} on it is MIG-<uuid>."
    fix = "Pass the MIG-<uuid> that this prints:\nnvidia-smi -L"
    yield finding("error" if failed else "warning", "mig-old-uuid-format", message, fix)


RULES: tuple[Rule, ...] = (_has_instances, _name_format)
