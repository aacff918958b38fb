"""The options of `torchrun` and `deepspeed`. Only those that count ranks matter to a rehearsal."""

from dataclasses import dataclass, field

from windtunnel.core.errors import InputError

# Any other option takes a value. From torch 2.14's and DeepSpeed 0.19's parsers, with "-" for "_".
_TORCHRUN_FLAGS = {"m", "module", "standalone", "no-python", "run-path", "use-env", "virtual-local-rank"}
_DEEPSPEED_FLAGS = {
    "module", "no-python", "no-local-rank", "no-ssh", "no-ssh-check", "force-multi", "save-pid", "elastic-training",
    "bind-cores-to-rank", "q", "quiet",
}  # fmt: skip
_ALL_GPUS = ("gpu", "auto", "-1")


@dataclass(frozen=True)
class Line:
    """What a launcher's line asks for."""

    words: list[str]
    """The script and its arguments."""
    is_module: bool
    gpus_per_node: int | None
    """None is all that the machine has."""
    nodes: int | None
    """None where the line does not say."""
    is_distributed: bool = True
    variables: dict[str, str] = field(default_factory=dict)
    rank_option: str | None = None


def read_torchrun(launcher: str, words: list[str]) -> Line:
    options, rest = _split(launcher, words, _TORCHRUN_FLAGS)
    # argparse takes any unique beginning of a name, and `--nproc 8` is common.
    per_node = next(
        (value for name, value in options.items() if name[:2] == "np" and "nproc-per-node".startswith(name)), "1"
    )
    nodes = next((value for name, value in options.items() if name[:2] == "nn" and "nnodes".startswith(name)), None)
    is_old = launcher == "torch.distributed.launch" and "use-env" not in options
    return Line(
        words=rest,
        is_module="m" in options or "module" in options,
        gpus_per_node=None if per_node.lower() in _ALL_GPUS else _count("--nproc-per-node", per_node),
        # An elastic job, MIN:MAX, is rehearsed at its smallest, where each GPU holds the most.
        nodes=None if nodes is None else _count("--nnodes", nodes.partition(":")[0]),
        rank_option="--local-rank" if is_old else None,
    )


def read_deepspeed(words: list[str]) -> Line:
    options, rest = _split("deepspeed", words, _DEEPSPEED_FLAGS)
    per_node = options.get("num-gpus", options.get("num-accelerators", "-1"))
    nodes = options.get("num-nodes", "-1")
    if included := options.get("include", options.get("i")):
        hosts = included.split("@")
        slots = hosts[0].partition(":")[2]
        per_node, nodes = str(len(slots.split(","))) if slots else per_node, str(len(hosts))
    return Line(
        words=rest,
        is_module="module" in options,
        gpus_per_node=None if per_node in _ALL_GPUS else _count("--num_gpus", per_node),
        nodes=None if nodes in _ALL_GPUS else _count("--num_nodes", nodes),
        rank_option=None if "no-local-rank" in options else "--local_rank",
    )


def _split(launcher: str, words: list[str], flags: set[str]) -> tuple[dict[str, str], list[str]]:
    options: dict[str, str] = {}
    rest = list(words)
    while rest and (rest[0].startswith("-") or not rest[0].strip()):
        word = rest.pop(0)
        if word == "--":
            break
        name, has_value, value = word.lstrip("-").partition("=")
        name = name.replace("_", "-").strip()
        if name and not has_value and name not in flags:
            if not rest or rest[0].startswith("--") or rest[0].endswith(".py"):
                raise InputError(
                    f"{launcher}'s {word} has no value. If a shell variable gives it, that is not set here."
                )
            value = rest.pop(0)
        options[name] = value
    if "no-python" in options:
        raise InputError(f"With --no-python {launcher} starts another program. Name the Python script that it runs.")
    return options, rest


def _count(option: str, text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        hint = "" if text else " If a shell variable gives it, that is not set here."
        raise InputError(f"{option} takes a whole number from 1 up, not {text!r}.{hint}")
    return int(text)
