"""Whether a requested torch was ever published. One that is installed evidently was, by someone."""

from dataclasses import replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.paste.installs import request_for
from windtunnel.diagnose.doctor.planned import matching_releases, pinned_version
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.stack import Request, Stack
from windtunnel.diagnose.doctor.versions import Pair, cuda_in_tag, dotted, series
from windtunnel.diagnose.doctor.wheels import best_wheel, own_wheel, reinstall_advice, suits_python

# Before this release the table lists the usual builds, not all of them.
_COMPLETE_SINCE = Version("1.13.0")
# Source: pytorch/pytorch RELEASE.md.
_LAST_SERIES_FOR_CUDA_12 = (2, 14)
_LOOK_IT_UP = "Check pytorch.org/get-started, or update Windtunnel."


def _was_published(stack: Stack) -> Findings:
    refusal = stack.seen("pip_found_nothing")
    request = _refused_request(stack, refusal.values.get("specifier", "")) if refusal else stack.request
    if request is None or request.index == "other":
        return
    reason, certain = _why_not_published(request, stack)
    if refusal:
        message = f"pip found no torch{refusal.values.get('specifier', '')}. {reason or _why_missed(request, stack)}"
        yield finding("error", "no-such-build", message, _instead(stack, request))
    elif reason and request.index == "cuda-or-pypi":
        message = f"{reason} pip takes the wheel on PyPI instead, without a word."
        yield finding("warning", "no-such-build", message, _instead(stack, request))
    elif reason and request.index == "any" and own_wheel(stack):
        yield finding("info", "no-such-build", f"{reason} One of the same major version is planned instead.")
    elif reason:
        is_fault = certain and (stack.source == "planned" or stack.torch is None)
        yield finding("error" if is_fault else "warning", "no-such-build", reason, _instead(stack, request))


def _refused_request(stack: Stack, specifier: str) -> Request:
    try:
        request = request_for(SpecifierSet(specifier.rstrip(".")), "")
    except InvalidSpecifier:
        return Request()
    index = stack.seen("pip_index")
    asked = stack.request.cuda if stack.request else None
    return Request(request.torch, request.cuda or asked or cuda_in_tag(index.text if index else None))


def _instead(stack: Stack, request: Request) -> str:
    """Keep as much of the request as can be kept."""
    planned = replace(stack, source="planned")
    concessions = ((request.torch, request.cuda), (request.torch, None), (None, request.cuda), (None, None))
    return reinstall_advice(planned, next(filter(None, (best_wheel(planned, *kept) for kept in concessions)), None))


def _why_not_published(request: Request, stack: Stack) -> tuple[str | None, bool]:
    """The reason, and whether the tables are complete enough to be sure of it."""
    releases, cuda, pinned = matching_releases(request, stack), request.cuda, pinned_version(request)
    if not releases:
        closed = pinned and pinned >= _COMPLETE_SINCE and series(pinned) < _newest_on_record()
        return (f"There is no torch {pinned}.", True) if closed else (None, False)
    if request.index == "cuda-or-pypi":
        releases = releases[:1]
    torch = releases[0].torch
    if cuda is None or any(tables.build(release.torch, cuda) for release in releases):
        return None, False
    if cuda > _newest_cuda() and series(torch) >= _newest_on_record():
        return None, False
    if len({series(release.torch) for release in releases}) > 1:
        return f"No torch was built for CUDA {dotted(cuda)}. The wheel's CUDA need not match the system's.", True
    offered = ", ".join(dotted(build.cuda) for build in tables.builds_of(torch) if build.in_matrix)
    if torch >= _COMPLETE_SINCE and series(torch) <= _newest_on_record():
        return f"torch {torch} has no build for CUDA {dotted(cuda)}, only for {offered}.{_span_of(cuda)}", True
    dropped = cuda[0] <= 12 and series(torch) > _LAST_SERIES_FOR_CUDA_12
    return f"No build of torch {torch} for CUDA {dotted(cuda)} is on record.{_span_of(cuda)}", dropped


def _why_missed(request: Request, stack: Stack) -> str:
    """Why pip may not find a wheel that exists."""
    releases = matching_releases(request, stack)
    if releases and not suits_python(releases[0], stack.python):
        return _python_complaint(releases[0], stack)
    index = "A +cu build is on PyTorch's own index, not on PyPI, and it" if request.cuda else "It"
    return f"{index} is built for {_pythons(releases[0] if releases else None)}, on 64-bit systems."


def _suits_planned_python(stack: Stack) -> Findings:
    release = tables.release(stack.torch)
    if stack.source == "planned" and release and release.python_range and not suits_python(release, stack.python):
        # The next Python up often has experimental wheels.
        experimental = stack.python == (3, release.python_range[1][1] + 1)
        fix = reinstall_advice(stack, best_wheel(stack))
        yield finding("warning" if experimental else "error", "no-such-build", _python_complaint(release, stack), fix)


def _is_in_tables(stack: Stack) -> Findings:
    if stack.source != "planned":
        is_newer = stack.torch and Version(stack.torch.base_version) > tables.releases()[-1].torch
        subject = f"torch {stack.torch} is not in the tables" if is_newer else None
    else:
        refuted = stack.request and _why_not_published(stack.request, stack)[0]
        subject = None if refuted and not own_wheel(stack) else _gap_in_plan(stack)
    if subject:
        message = f"{subject} (as of {tables.as_of()}), so what depends on that is unknown, not wrong."
        yield finding("warning" if stack.source == "planned" else "info", "unknown-version", message, _LOOK_IT_UP)


def _gap_in_plan(stack: Stack) -> str | None:
    wheel = own_wheel(stack)
    if wheel:
        return None if wheel.build.architectures else f"The architectures of {wheel} are not in the tables"
    parts = [f"torch {stack.torch or ''}".strip(), stack.torch_cuda and f"for CUDA {dotted(stack.torch_cuda)}"]
    asked = stack.torch_cuda or (stack.torch and stack.accelerator != "cpu")
    return f"{' '.join(filter(None, parts))} is not in the tables" if asked else None


def _newer_releases_exist(stack: Stack) -> Findings:
    wheel, newest = own_wheel(stack), tables.releases()[-1]
    left_to_us = stack.source == "planned" and (stack.request is None or stack.request == Request())
    if left_to_us and wheel and wheel.build.series == _newest_on_record() < series(newest.torch):
        message = (
            f"Releases up to {newest.torch} exist, for CUDA {dotted(newest.pypi_cuda)}. "
            "The tables do not say which cards they support, so they are not recommended."
        )
        yield finding("info", "newer-release", message)


def _newest_on_record() -> Pair:
    """The newest series whose builds are all known. It may yet get patch releases."""
    return max(build.series for build in tables.builds() if build.architectures)


def _newest_cuda() -> Pair:
    return max(build.cuda for build in tables.builds())


def _span_of(cuda: Pair) -> str:
    built = [release.torch for release in tables.releases() if tables.build(release.torch, cuda)]
    return f" CUDA {dotted(cuda)} builds run from torch {built[0]} to {built[-1]}." if built else ""


def _pythons(release: tables.Release | None) -> str:
    known = release.python_range if release else None
    return f"Python {dotted(known[0])} to {dotted(known[1])}" if known else "some versions of Python only"


def _python_complaint(release: tables.Release, stack: Stack) -> str:
    return f"torch {release.torch} is built for {_pythons(release)}, and this is {dotted(stack.python or (0, 0))}."


RULES: tuple[Rule, ...] = (_was_published, _suits_planned_python, _is_in_tables, _newer_releases_exist)
