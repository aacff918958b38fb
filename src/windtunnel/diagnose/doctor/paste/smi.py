"""`nvidia-smi` in its layouts: the table (old, wide and with MIG), `-L`, `-q` and `--query-gpu` as CSV."""

import re

from windtunnel.core.hardware import all_gpus
from windtunnel.core.hardware.names import has_about
from windtunnel.core.units.numbers import MIB
from windtunnel.diagnose.doctor.architecture import device_named
from windtunnel.diagnose.doctor.paste.fields import DRIVER, settle
from windtunnel.diagnose.doctor.stack import Device, Stack
from windtunnel.diagnose.doctor.versions import pair

_HEADER = re.compile(
    rf"(?:(?:Driver|KMD) Version\s*:\s*{DRIVER}\s+|^(?=CUDA (?:UMD )?Version {{4}}))"
    r"CUDA (?:UMD )?Version\s*:\s*(\d\d\.\d)"
)
_DEVICE_ROW = re.compile(r"\|\s*(\d{1,2})\s+(\S.{0,40}?)\s+(?:On|Off|WDDM|TCC|MCDM)\s*\|")
_MEMORY = re.compile(r"MiB\s*/\s*(\d{3,6})MiB")
_MIG_MODE_ROW = re.compile(r"\|\s+\|\s+\|\s+Enabled\s*\|")
_MIG_DEVICE_ROW = re.compile(r"\|\s*\d{1,2}\s+\d{1,2}\s+\d{1,2}\s+\d{1,2}\s*\|")
_MIG_LISTED = re.compile(r"MIG \S{1,30}\s+Device\s+\d+: \(UUID: MIG-(GPU-|[0-9a-fx*]{4})?")
_PRODUCT = re.compile(r"Product Name\s+: (\S.{0,60})")
_CSV_ROW = re.compile(r"(?:(\d{1,2}), )?((?:NVIDIA|Tesla|GeForce|Quadro) [^,]{1,50}),( .*)")


class SmiReader:
    """Reads line by line. A row about MIG belongs to the device above it."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._device: Device | None = None
        self._cut_name = ""
        self._unnumbered = 0

    def read(self, line: str, previous: str) -> None:
        stack = self._stack
        if "Version" in line and (match := _HEADER.search(line)):
            settle(stack, "driver_cuda", pair(match[2]))
            if match[1]:
                settle(stack, "driver", match[1])
        elif "|" in line and (match := _DEVICE_ROW.search(line)):
            self._device = stack.add_device(int(match[1]), device_named(_without_cut_word(match[2])))
            self._cut_name = match[2].removesuffix("...") if match[2].endswith("...") else ""
            if re.search(r"WDDM|MCDM|TCC", match[0]):
                settle(stack, "platform", "windows")
        elif self._device and self._cut_name and (match := _MEMORY.search(line)):
            _complete_name(self._device, self._cut_name, int(match[1]) * MIB)
            self._cut_name = ""
        elif match := _PRODUCT.match(line):
            self._add(None, device_named(match[1]))
        elif match := _CSV_ROW.match(line):
            self._read_csv_row(match)
        else:
            self._read_mig(line, previous)

    def _read_csv_row(self, match: re.Match[str]) -> None:
        device = device_named(match[2])
        if capability := re.search(r" (\d{1,2}\.\d)(?:,|$)", match[3]):
            device.capability = pair(capability[1])
        if driver := re.search(rf" {DRIVER}(?:,|$)", match[3]):
            settle(self._stack, "driver", driver[1])
        if capability or driver:
            self._add(int(match[1]) if match[1] else None, device)

    def _read_mig(self, line: str, previous: str) -> None:
        stack = self._stack
        listed = _MIG_LISTED.match(line)
        if listed or _MIG_DEVICE_ROW.match(line):
            stack.mig_instances = (stack.mig_instances or 0) + 1
            if listed and listed[1]:
                stack.mig_names_are_old = listed[1] == "GPU-"
        elif "No MIG devices found" in line or "No GPU instances found" in line:
            settle(stack, "mig_instances", 0)
        elif self._device and _says_mig_is_on(line, previous):
            self._device.mig_enabled = True

    def _add(self, index: int | None, device: Device) -> None:
        self._device = self._stack.add_device(self._unnumbered if index is None else index, device)
        self._unnumbered += 1


def _says_mig_is_on(line: str, previous: str) -> bool:
    return bool(_MIG_MODE_ROW.match(line) or (previous == "MIG Mode" and re.fullmatch(r"Current\s+: Enabled", line)))


def _without_cut_word(name: str) -> str:
    """The narrow table shortens names, and `A10...` may be an A100. A word that was cut is no evidence."""
    return re.sub(r"\w*\.\.\.$", "...", name)


def _complete_name(device: Device, start: str, memory_bytes: int) -> None:
    """Where the uncut words give the model, the memory tells its variants apart. The catalog lacks many models."""
    cards = [
        card
        for card in all_gpus()
        if card.compute_capability == device.capability and has_about(card, memory_bytes)
        if card.name.removeprefix("NVIDIA ").startswith(start.removeprefix("NVIDIA "))
    ]
    if len(cards) == 1:
        device.name = cards[0].name
