"""What someone means to install: `pip install` commands, wherever they stand, and the stages of a Dockerfile."""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from windtunnel.diagnose.doctor.paste.packages import is_relevant
from windtunnel.diagnose.doctor.stack import Request, Stack
from windtunnel.diagnose.doctor.versions import cuda_in_tag, parse_version

_MAX_CHARACTERS = 8192
_MAX_NAMES = 256
_FROM = re.compile(r"(?:FROM|from(?=.*[:$]))\s+(?:--platform=\S+\s+)?([\w$][\w${}./:@-]*)(?:\s+(?i:as)\s+(\S+))?$")
_SETTING = re.compile(r"""(\w+)(?:=|\s+)("[^"]*"|'[^']*'|\S*)""")
_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}$]{0,100}))?\}|\$(\w+)")
# Only at the start of a command: in running text, "pip install torch" is advice.
_PIP_INSTALL = re.compile(
    r"(?:^|[$#>%!;&/]\s*|(?i:run)\s+(?:--\S+\s+)*|-m\s+|uv\s+)(?:[A-Z_]{2,40}=\S{0,200}\s+){0,8}"
    r"pip[\d.]*\s+(?:-[\w=-]{1,40}\s+){0,4}install\s([^;&|]*)"
)
_UNSEEN = re.compile(
    r"pip[\d.]*\s+install\s(?:[^;&|]{0,500}\s)?(?:-r|--requirement|-e\s|['\"]?\.(?![\w.]))|\buv sync|\bpoetry install"
    r"|(?:conda|mamba)\s+(?:env\s+(?:create|update)|(?:install|create)\s[^;&|]{0,500}\bpytorch\b)"
)
# By each option and variable of pip and uv that names an index: whether PyPI is then left out, or comes second.
_REPLACES_PYPI = {
    **dict.fromkeys(("--index-url", "-i", "--index", "--default-index", "--torch-backend"), True),
    **dict.fromkeys(("PIP_INDEX_URL", "UV_INDEX_URL", "UV_TORCH_BACKEND"), True),
    **dict.fromkeys(("--extra-index-url", "-f", "--find-links", "PIP_EXTRA_INDEX_URL"), False),
}
_INDEX_OPTION = re.compile(rf"(?:^|\s)({'|'.join(_REPLACES_PYPI)})[\s=]+(\S*/whl\S*|\S*\b(?:cu\d{{2,3}}|cpu)\b\S*)")


class InstallReader:
    """Reads line by line, joining continued lines and filling in a Dockerfile's variables."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._unfinished = ""
        self._variables: dict[str, str] = {}
        self._stages: dict[str, str] = {}

    def read(self, line: str) -> None:
        if self._unfinished and line.startswith("#"):
            return
        line, self._unfinished = f"{self._unfinished} {line}".strip()[:_MAX_CHARACTERS], ""
        if line.endswith("\\"):
            self._unfinished = line[:-1]
        elif not line.startswith("# "):
            self._read_command(_REFERENCE.sub(self._value, line)[:_MAX_CHARACTERS])

    def _value(self, reference: re.Match[str]) -> str:
        return self._variables.get(reference[1] or reference[3]) or reference[2] or reference[0]

    def _read_command(self, command: str) -> None:
        if match := _FROM.match(command):
            self._stack.image = self._stages.get(match[1], match[1])[:200]
            if match[2] and len(self._stages) < _MAX_NAMES:
                self._stages[match[2]] = self._stack.image
        elif command[:4].upper() in ("ARG ", "ENV ") and len(self._variables) < _MAX_NAMES:
            self._variables |= {name: value.strip("\"'")[:200] for name, value in _SETTING.findall(command[4:])}
        else:
            self._stack.installs_unseen |= bool(self._stack.image and _UNSEEN.search(command))
            for match in _PIP_INSTALL.finditer(command) if "install" in command else ():
                self._read_pip_install(match[1], match[0])

    def _read_pip_install(self, arguments: str, command: str) -> None:
        settings = [f"{name}={value}" for name, value in self._variables.items() if name in _REPLACES_PYPI]
        for word in arguments.split():
            requirement = _requirement(word.strip("\"'"))
            if requirement is None:
                continue
            name = canonicalize_name(requirement.name)
            pins = [parse_version(part.version) for part in requirement.specifier if part.operator == "=="]
            if name != "torch":
                self._stack.requested_packages[name] = pins[0] if pins else None
            elif requirement.specifier or self._stack.request is None:  # pip keeps a torch that is already there.
                self._stack.request = request_for(requirement.specifier, " ".join([command, *settings]))


def request_for(specifier: SpecifierSet, options: str) -> Request:
    """What pip would look for, given torch's specifier and the rest of the command."""
    written = str(specifier)
    versions = SpecifierSet(re.sub(r"\+[^,]*", "", written))
    indexes = _INDEX_OPTION.findall(options)
    if re.search(r"\+(cpu|rocm|xpu)|dev", written) or any(re.search("cpu|rocm|xpu|nightly", url) for _, url in indexes):
        return Request(versions, None, "other")
    if cuda := cuda_in_tag(written):
        return Request(versions, cuda, "cuda")
    for option, url in indexes:
        if cuda := cuda_in_tag(url):
            return Request(versions, cuda, "cuda" if _REPLACES_PYPI[option] else "cuda-or-pypi")
    return Request(versions, None, "pypi")


def _requirement(word: str) -> Requirement | None:
    name = re.match(r"[\w-]*", word)
    if len(word) > 100 or not name or not is_relevant(canonicalize_name(name[0])):
        return None
    try:
        return Requirement(word)
    except InvalidRequirement:
        return None
