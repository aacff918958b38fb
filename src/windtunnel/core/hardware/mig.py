"""Whether a set of MIG instances fits on a card, and where."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from windtunnel.core.errors import InputError
from windtunnel.core.hardware.catalog import find_gpu, mig_profiles
from windtunnel.core.hardware.gpu import Gpu, MigProfile

# Every seven-slice card whose listing was found places its instances as this one does.
REFERENCE_CARD = "h100-sxm"
_MEDIA_SUFFIX = "+me"
_MAX_LAYOUT_CHARACTERS = 1000
# `2x3g.40gb`, `3g.40gb x2`, or with its first memory slice `3g.40gb:4`.
_ITEM = re.compile(r"(?:(?P<before>[1-9])x)?(?P<name>.*?)(?::(?P<start>[0-9])|x(?P<after>[1-9]))?")


def parse_layout(card: Gpu, layout: str) -> list[MigProfile]:
    """The profiles in a list such as `3g.40gb,3g.40gb` or `9,9`. One that is given a position may start only there."""
    if len(layout) > _MAX_LAYOUT_CHARACTERS:
        raise InputError("--mig-layout is far longer than any layout. A card holds at most seven instances.")
    text = re.sub(r"\s*[x*\u00d7]\s*", "x", unicodedata.normalize("NFKC", layout).lower())
    text = re.sub(r"nvidia\.com/|mig-?|(?<=[0-9])\s(?=gb)|[\"'\[\]]", "", re.sub(r"(?<=g),(?=[0-9]+gb)", ".", text))
    words = [word for word in re.split(r"[\s,;]|\+(?!me)", text) if word]
    return [profile for word in words or [""] for profile in _parse_item(card, word)]


def _parse_item(card: Gpu, word: str) -> list[MigProfile]:
    item, profiles = _ITEM.fullmatch(word), mig_profiles(card)
    assert item, "the name takes whatever the other parts leave"
    known = {profile.name: profile for profile in profiles}
    known |= {str(profile.profile_id): profile for profile in profiles if profile.profile_id is not None}
    if not (profile := known.get(item["name"])):
        names = ", ".join(profile.name for profile in profiles)
        raise InputError(
            f"{card.id} has no MIG profile {word[:40]!r}. Give one for each user, joined with commas: {names}."
        )
    if item["start"]:
        if int(item["start"]) not in (starts := allowed_starts(profile)):
            raise InputError(f"{profile.name} starts at {' or '.join(map(str, starts))}, not at {item['start']}.")
        profile = replace(profile, starts=(int(item["start"]),))
    return [profile] * int(item["before"] or 1) * int(item["after"] or 1)


def exceeded_limit(card: Gpu, wanted: Sequence[MigProfile]) -> str | None:
    """The count that rules a layout out wherever its instances are placed, in words."""
    whole = mig_profiles(card)[-1]
    if (compute := sum(profile.compute_slices for profile in wanted)) > whole.compute_slices:
        return f"It needs {compute} compute slices, and {card.id} has {whole.compute_slices}."
    if (memory := sum(profile.memory_slices for profile in wanted)) > whole.memory_slices:
        return f"It needs {memory} memory slices, and {card.id} has {whole.memory_slices}."
    counts = Counter(profile.name for profile in wanted)
    for profile in wanted:
        if (count := counts[profile.name]) > profile.max_instances:
            return f"It has {count} of {profile.name}, and {card.id} allows {profile.max_instances}."
    if sum(profile.name.endswith(_MEDIA_SUFFIX) for profile in wanted) > 1:
        return f"Only one instance can hold the media engines ({_MEDIA_SUFFIX})."
    return None


def place(wanted: Sequence[MigProfile], taken: frozenset[int] = frozenset()) -> list[int] | None:
    """A first memory slice for each instance such that none overlap, if there is such a choice."""
    if not wanted:
        return []
    for start in allowed_starts(wanted[0]):
        span = frozenset(range(start, start + wanted[0].memory_slices))
        if not span & taken and (rest := place(wanted[1:], taken | span)) is not None:
            return [start, *rest]
    return None


def with_more_compute(card: Gpu, wanted: Sequence[MigProfile]) -> list[MigProfile] | None:
    """The layout with one instance given compute that would stay unused, since no memory is left to go with it."""
    profiles = mig_profiles(card)
    if sum(profile.memory_slices for profile in wanted) < profiles[-1].memory_slices:
        return None
    candidates = (
        [*wanted[:index], larger, *wanted[index + 1 :]]
        for index, profile in enumerate(wanted)
        for larger in profiles
        if larger.memory_slices == profile.memory_slices and larger.compute_slices > profile.compute_slices
    )
    return next((each for each in candidates if not exceeded_limit(card, each) and place(each) is not None), None)


def allowed_starts(profile: MigProfile) -> tuple[int, ...]:
    """The profile's listed placements, else those of the same shape on the reference card."""
    if profile.starts:
        return profile.starts
    return next(
        other.starts or ()
        for other in mig_profiles(find_gpu(REFERENCE_CARD))
        if (other.compute_slices, other.memory_slices) == (profile.compute_slices, profile.memory_slices)
    )
