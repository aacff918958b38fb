"""Which of the user's lines a finding points to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.paths import package_of, place
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.shared import Context, Frame, users_line

_MAX_LISTED = 3


Site = tuple[str, tuple[str, int] | None]


class Place(TypedDict):
    file: str | None
    line: int | None


def at(where: Context | Frame | None) -> Place:
    file, line = where.source() if isinstance(where, Context) else users_line(where)
    return Place(file=file, line=line)


def origin(context: Context) -> Context:
    """The forward call that is responsible."""
    return context.forward or context


def site(context: Context) -> Site:
    """Equal for all that one line of a module does, forward and backward. Contexts differ by more."""
    call = origin(context)
    return call.module, (call.stack.file, call.stack.line) if call.stack else None


def frames(context: Context) -> list[Frame]:
    """Of the responsible call, innermost first."""
    stack = origin(context).stack
    return list(stack.outwards()) if stack else []


def heaviest(job: Subject, launches: Iterable[Launch]) -> Launch:
    """The slowest launch of the line that takes the most time."""
    by_line: dict[object, list[Launch]] = defaultdict(list)
    for launch in launches:
        by_line[launch.context.source()].append(launch)
    return max(max(by_line.values(), key=job.seconds_in), key=lambda launch: job.seconds_in([launch]))


def model_call(context: Context) -> Frame | None:
    """The frame that calls the outermost module, around which a `with` belongs."""
    forwards = [frame for frame in frames(context) if frame.function == "forward" and frame.caller]
    return forwards[-1].caller if forwards else origin(context).stack


def libraries(context: Context) -> list[str]:
    """The installed packages other than torch that the call passes through, innermost first."""
    packages = (package_of(frame.file) for frame in frames(context))
    return list(dict.fromkeys(name for name in packages if name and name != "torch"))


def owner(context: Context) -> str | None:
    """The library whose code makes the call, or None where the user's own does."""
    for frame in frames(context):
        if frame.is_users:
            return None
        if (name := package_of(frame.file)) and name != "torch":
            return name
    return None


def also_at(contexts: Iterable[Context], shown: Place) -> str:
    """A sentence on the other lines that share the cause, or nothing."""
    lines = dict.fromkeys(context.source() for context in contexts)
    others = [place(file, line, is_brief=True) for file, line in lines if file and Place(file=file, line=line) != shown]
    more = f" and {len(others) - _MAX_LISTED} more" if len(others) > _MAX_LISTED else ""
    return f" Also at {', '.join(others[:_MAX_LISTED])}{more}." if others else ""
