"""From a name as people type it to a card or a MIG slice."""

import difflib
import re
import unicodedata
from functools import cache

from windtunnel.core.errors import InputError
from windtunnel.core.hardware.catalog import all_gpus, mig_slices, short_names
from windtunnel.core.hardware.gpu import Gpu

_MAX_NAME_CHARACTERS = 200
# `nvidia-smi -L` puts "GPU 0:" before a name and its UUID after.
_DECORATION = re.compile(r"^\s*gpu \d+:|\(uuid:.*|nvidia|geforce|tesla|(?<=sxm)\d(?!\d)|[^a-z0-9]")
_FORM = re.compile(r"pci-?e|sxm\d?(?!\d)|nvl")
_SIZE = re.compile(r"(?<![a-z0-9])(\d{1,3}) ?g(?:i?b)?(?![a-z0-9])")
# CUDA reports from 91% of the advertised size up.
_LEAST_SHARE_OF_ADVERTISED = 0.9
_SLICE = re.compile(r"(?P<card>.*?)(?:\s*:\s*(?:mig[ -]?)?|[ _-]mig[ -]?|[\s_])(?P<profile>\d+g[.,]\d+gb\S*)")


def find_gpu(name: str) -> Gpu:
    """The GPU with this id, short name or `nvidia-smi` name, in any letter case. `CARD:PROFILE` is a MIG slice."""
    if len(name) > _MAX_NAME_CHARACTERS:
        raise InputError(f"A GPU's name has at most {_MAX_NAME_CHARACTERS} characters. `windtunnel gpus` lists them.")
    typed = unicodedata.normalize("NFKC", name).strip().lower()
    if match := _SLICE.fullmatch(typed):
        return _find_slice(_find_card(match["card"]), match["profile"].replace(",", "."))
    card, colon, profile = typed.partition(":")
    if colon and _key(card) in _cards_by_key():
        return _find_slice(_find_card(card), profile)
    return _find_card(typed)


def _find_card(typed: str) -> Gpu:
    if card := _cards_by_key().get(_key(typed)) or _described(typed):
        return card
    suggestions = _suggestions(_key(typed))
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    raise InputError(
        f"No GPU is called {typed!r}.{hint} `windtunnel gpus` lists the catalog, and --gpu-file describes another card."
    )


def _described(typed: str) -> Gpu | None:
    """The one card of this model that has the size and form given, in any order: `V100 32GB PCIe`, `L4 24GB`."""
    forms, sizes = [form.replace("-", "").rstrip("0123456789") for form in _FORM.findall(typed)], _SIZE.findall(typed)
    model = _cards_by_key().get(_model(typed))
    cards = [
        card
        for card in all_gpus()
        if model and _model(card.id) == _model(model.id) and all(form in card.id for form in forms)
        if all(has_about(card, int(size) * 2**30) for size in sizes)
    ]
    return cards[0] if len(cards) == 1 else None


def has_about(card: Gpu, size_bytes: int) -> bool:
    """Whether this could be the card's size as it is advertised, or as `nvidia-smi` gives it."""
    return _LEAST_SHARE_OF_ADVERTISED * size_bytes <= card.capacity_bytes <= 1.01 * size_bytes


def _model(name: str) -> str:
    return _key(_FORM.sub("", _SIZE.sub("", name)))


def _find_slice(card: Gpu, profile: str) -> Gpu:
    slices = {gpu.id.partition(":")[2]: gpu for gpu in mig_slices(card)}
    if not slices:
        raise InputError(f"The catalog has no MIG profiles for {card.id}. `windtunnel gpus` names the cards with some.")
    if profile not in slices:
        raise InputError(f"{card.id} has no MIG profile {profile!r}. It has {', '.join(slices)}.")
    return slices[profile]


def _suggestions(key: str) -> list[str]:
    known = _cards_by_key()
    containing = [other for other in known if len(key) > 2 and key in other]
    contained = sorted((other for other in known if other in key), key=len)[-1:]
    similar = containing + contained or difflib.get_close_matches(key, known, n=8)
    return list(dict.fromkeys(known[other].id for other in similar))[:3]


def _key(name: str) -> str:
    """A name without what differs between spellings: `Tesla V100-SXM2-16GB` and `v100-sxm-16gb` share one."""
    return _DECORATION.sub("", name.lower())


@cache
def _cards_by_key() -> dict[str, Gpu]:
    by_id = {card.id: card for card in all_gpus()}
    # Later entries win: one rare part calls itself plain "NVIDIA H100", and must not take over `h100`.
    names = {card.name: card.id for card in by_id.values()} | short_names() | {id_: id_ for id_ in by_id}
    return {_key(name): by_id[id_] for name, id_ in names.items()}
