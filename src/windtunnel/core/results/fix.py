"""What to do about a finding, as data."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

ChangeName = Literal[
    "bf16", "fp16", "tf32", "checkpointing", "fused-optimizer", "expandable-segments",
    "8-bit-optimizer", "fused-attention", "batch-size", "gpu",
]  # fmt: skip


class Change(NamedTuple):
    """What a fix does to the job, for `--try` and `plan` to do the same. Where `--try` has it, the names agree."""

    name: ChangeName
    value: int | str | None = None


class TrainerArguments(NamedTuple):
    """Keyword arguments for a library's trainer, whose users have no loop to edit."""

    where: str
    """The class that takes them, and the line that calls it."""
    keywords: tuple[str, ...]


class Fix(str):
    """A fix in its parts. Code reads the parts, and a renderer lays them out.

    It is also their plain text, one after the other, since `fix` is text in JSON and to users of the Python API.
    """

    text: str
    """Advice in sentences."""
    commands: tuple[str, ...]
    """For a shell."""
    code: str
    """Lines of Python."""
    arguments: TrainerArguments | None
    changes: tuple[Change, ...]
    caution: str
    """How it alters the training. That belongs in the finding's message, so the plain text leaves it out."""
    steps: tuple["Fix", ...]
    """The separate fixes that `join_fixes` made it of."""

    def __new__(
        cls,
        text: str = "",
        *commands: str,
        code: str = "",
        arguments: TrainerArguments | None = None,
        changes: Iterable[Change] = (),
        caution: str = "",
        steps: Iterable["Fix"] = (),
    ) -> "Fix":
        lines = [text, *commands, code]
        if arguments:
            lines += [f"# Among the arguments of {arguments.where}:", *(f"{each}," for each in arguments.keywords)]
        fix = super().__new__(cls, "\n".join(filter(None, lines)))
        fix.text, fix.commands, fix.code, fix.arguments = text, commands, code, arguments
        fix.changes, fix.caution, fix.steps = tuple(changes), caution, tuple(steps)
        return fix

    @property
    def to_paste(self) -> str:
        """All but the advice."""
        return str(Fix("", *self.commands, code=self.code, arguments=self.arguments))

    def making(self, name: ChangeName, value: int | str | None = None, *, caution: str = "") -> "Fix":
        """The same as a single step, which makes this change."""
        changes = [Change(name, value)]
        return Fix(
            self.text, *self.commands, code=self.code, arguments=self.arguments, changes=changes, caution=caution
        )


def join_fixes(*fixes: Fix) -> Fix:
    """Several as one, with all of a trainer's arguments together."""
    settings = [fix.arguments for fix in fixes if fix.arguments]
    keywords = tuple(dict.fromkeys(keyword for each in settings for keyword in each.keywords))
    return Fix(
        " ".join(fix.text for fix in fixes if fix.text),
        *(command for fix in fixes for command in fix.commands),
        code="\n".join(fix.code for fix in fixes if fix.code),
        arguments=TrainerArguments(settings[0].where, keywords) if settings else None,
        changes=[change for fix in fixes for change in fix.changes],
        caution=" ".join(fix.caution for fix in fixes if fix.caution),
        steps=fixes,
    )


def encode_fix(value: object) -> str:
    """The hook with which msgspec writes a fix, as its plain text."""
    if not isinstance(value, Fix):
        raise NotImplementedError(type(value))
    return str(value)
