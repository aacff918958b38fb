"""The options of a comparison of cards."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from windtunnel.analysis.cost import Length
from windtunnel.cli.options.groups import Text, option
from windtunnel.core.errors import InputError
from windtunnel.core.hardware import find_gpu
from windtunnel.core.units.counts import parse_count, read_option
from windtunnel.rehearsal import Setup
from windtunnel.rehearsal.compare.batch import BatchChoice
from windtunnel.rehearsal.compare.ranking import Comparison, rented_cards
from windtunnel.rehearsal.fit.largest import Search
from windtunnel.rehearsal.fit.option import find_varied

_compare = partial(option, "Comparing cards")


@dataclass(frozen=True)
class CompareOptions:
    compare: Annotated[bool, _compare(None, "Rank the cards that can be rented: fits, time, cost.", "--compare")] = (
        False
    )
    cards: Annotated[list[str] | None, _compare("NAMES", "Compare only these, such as l4,a100,h100.")] = None
    global_batch: Annotated[
        Text, _compare("N", "With --fit: find the micro-batch, accumulation and count, up to --gpus, that keep it.")
    ] = None

    def read(self, setup: Setup, search: Search | None) -> Comparison | None:
        size = read_option("--global-batch", self.global_batch, parse_count)
        if size and not search:
            raise InputError("--global-batch needs the script's option for the batch, as in --fit=--batch-size.")
        terms = setup.terms
        if size and (terms.deadline_seconds or terms.budget) and terms.length == Length():
            raise InputError(
                "With --global-batch, a deadline or a budget needs --total-steps, --tokens or --epochs: "
                "the script works out its own length for another batch."
            )
        batch = BatchChoice(size, find_varied(search.option, setup.job.arguments), search.most) if search else None
        if not self.compare and not self.cards:
            return Comparison([setup.gpu], batch) if size else None
        if search and not (size or terms.length.tokens or terms.length.epochs):
            raise InputError(
                "Steps of different batches cannot be compared. With --fit, give the size of the whole job "
                "(--tokens or --epochs), or a --global-batch to keep."
            )
        if None in terms.prices.given:
            raise InputError("--price must name its card in a comparison, as in --price h100=2.5. It may be repeated.")
        if not self.cards:
            cards = [setup.gpu, *rented_cards(terms)]
        elif not (
            cards := [find_gpu(name) for name in ",".join(self.cards).replace(";", ",").split(",") if name.strip()]
        ):
            raise InputError("--cards takes names with commas between them, such as l4,a100,h100.")
        return Comparison(list({card.id: card for card in reversed(cards)}.values()), batch)
