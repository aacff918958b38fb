"""Installed packages, from `pip list`, `pip freeze`, `pip show`, `conda list` and the end of `collect_env`."""

import re

from packaging.utils import canonicalize_name
from packaging.version import Version

from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import Pair, pair, parse_version

_RELEVANT = re.compile(
    r"torch(vision|audio)?|(pytorch-)?triton(-windows)?|numpy|flash-attn|xformers|deepspeed|vllm|tensorflow(-gpu)?"
    r"|nvidia-(cudnn|nccl|cuda-runtime|nvjitlink)(-cu1\d)?|cudatoolkit"
)
# Nothing may follow the version but a listing's columns, which keeps out advice such as "install torch==2.1.0 first".
_LISTED = re.compile(
    r"(?:^|(?<=[\]|:>] ))(?P<name>[A-Za-z][\w-]{3,40})(?:\s*==\s*|=|\s+)(?P<version>\d[\w.+]{2,70})"
    r"(?:(?:=|\s+)(?P<build>[<\w][\w.>]*[_>]\w*)(?:\s+[\w/:.-]+)?|\s+(?:/|[A-Z]:\\)\S+|\s+\d{1,2})?$"
)
# As `conda list`, `conda env export` and conda's plan of a transaction each write it.
_CONDA_TORCH = re.compile(r"\bpytorch[-=\s]{1,40}(\d[\d.]{4,8})[-=\s|]{1,40}([\w.]{0,20}(?:cuda\d|cpu_)[\w.]{0,40})")
_NOT_A_LISTING = re.compile(r"existing installation|requirement|Requires|depends on|requested", re.IGNORECASE)
_FLASH_WHEEL = re.compile(
    r"flash_attn-(\d[\w.]{1,20})(?:\+|%2B)(cu\d+torch[\d.]+cxx11abi(?:TRUE|FALSE))", re.IGNORECASE
)


def is_relevant(name: str) -> bool:
    return _RELEVANT.fullmatch(name) is not None


class PackageReader:
    """Reads line by line. `finish` hands the packages to the stack."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._from_conda: dict[str, Version] = {}
        self._conda_build: tuple[Version, Pair | None] | None = None

    def read(self, line: str, previous: str) -> None:
        if line.startswith("Successfully installed "):
            for word in line.split()[2:]:
                name, _, text = word.rpartition("-")
                if known := _package(name, text):
                    self._stack.packages[known[0]] = known[1]
        elif line.startswith("Version: ") and previous.startswith("Name: "):
            self._add(previous[6:], line[9:])
        elif "flash_attn-" in line and (match := _FLASH_WHEEL.search(line)):
            self._add("flash-attn", f"{match[1]}+{match[2]}")
        elif "pytorch" in line and (match := _CONDA_TORCH.search(line)):
            self._add("torch", match[1], match[2])
        elif len(line) < 300 and (match := _LISTED.search(line)) and not _NOT_A_LISTING.search(line):
            self._add(match["name"], match["version"], match["build"])

    def finish(self) -> None:
        """pip's view wins, because `collect_env` often lists conda's base environment beside another one."""
        stack = self._stack
        if "torch" not in stack.packages or stack.packages["torch"] == self._from_conda.get("torch"):
            stack.packages = self._from_conda | stack.packages
        if stack.foreign_listing:
            stack.packages = {}
        torch = stack.torch or stack.packages.get("torch")
        if self._conda_build and stack.accelerator is None and torch == self._conda_build[0]:
            stack.torch_cuda = self._conda_build[1]
            stack.accelerator = "cuda" if stack.torch_cuda else "cpu"

    def _add(self, written: str, text: str, conda_build: str | None = None) -> None:
        known = _package("torch" if written.lower() == "pytorch" else written, text)
        if known is None:
            return
        name, version = known
        first = (self._from_conda if conda_build else self._stack.packages).setdefault(name, version)
        if first.public != version.public and name.startswith("torch"):
            self._stack.foreign_listing = True
        if name == "torch" and (match := re.search(r"cuda(1\d|9)\.?(\d)|cpu_", conda_build or "")):
            self._conda_build = version, pair(f"{match[1]}.{match[2]}") if match[1] else None


def _package(written: str, text: str) -> tuple[str, Version] | None:
    name = canonicalize_name(written)
    version = parse_version(text) if is_relevant(name) else None
    # A version of fewer than three parts was cut short, or typed from memory.
    return (name, version) if version and len(version.release) >= 3 else None
