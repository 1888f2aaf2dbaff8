"""The servers of a case with disaggregated prefill: where each runs, and its launch."""

from dataclasses import dataclass, replace

from harness.engines.engine import Engine
from harness.engines.launch import Launch, LaunchContext, PairPart, Span, spans
from harness.errors import HarnessError
from harness.matrix.case import Case


@dataclass(frozen=True)
class PlacedServer:
    """One `vllm serve` of a pair that takes requests, and its place on the case's hosts and cards."""

    name: str  # "prefill", "decode", "decode-2" for a second decoder, "decode-dp1" for an external DP rank
    case: Case  # of its role
    instance: int  # the number of its prefiller or decoder among all of them
    dp_rank: int | None  # set if each DP rank is a server
    span: Span


def place_servers(case: Case, cards_per_host: int) -> list[PlacedServer]:
    """Return the servers of a pair, prefillers first."""
    placements = []
    copies = dict.fromkeys(case.roles, 0)
    for instance, (role, span) in enumerate(spans(case.parallel, cards_per_host)):
        copies[role] += 1
        name = role
        if case.parallel.copies(role) > 1:
            name = f"{role}-{copies[role]}"
        whole = PlacedServer(name, case.roles[role], instance, None, span)
        if whole.case.has_external_dp:
            placements += _one_for_each_rank(whole)
        else:
            placements.append(whole)
    return placements


def _one_for_each_rank(whole: PlacedServer) -> list[PlacedServer]:
    parallel, span = whole.case.parallel, whole.span
    if parallel.cards_per_rank > span.cards:
        raise HarnessError(
            f"{whole.case.id} needs one DP rank to span hosts, which external DP cannot do here. "
            "Remove data-parallel-external-lb."
        )
    placements = []
    for rank in range(parallel.dp):
        host, card = divmod(rank * parallel.cards_per_rank, span.cards)
        own = Span(span.first_host + host, 1, span.first_card + card, parallel.cards_per_rank)
        placements.append(replace(whole, name=f"{whole.name}-dp{rank}", dp_rank=rank, span=own))
    return placements


def example_launches(engine: Engine, case: Case, example: LaunchContext | None = None) -> dict[str, Launch]:
    """Return the launch of each server of any case, by name, on one made-up host that is wide enough."""
    example = example or LaunchContext.example(case)
    if not case.roles:
        return {"main": engine.launch(case, example)}
    launches = {}
    first_cards: dict[int, int] = {}
    for number, placed in enumerate(place_servers(case, case.cards)):
        first = placed.span.first_card
        part = PairPart(
            placed.name,
            placed.instance,
            first_cards.setdefault(placed.instance, first),
            placed.dp_rank,
            dp_port=9000 + placed.instance,
            kv_port=10000 + 2 * first_cards[placed.instance],
        )
        cards = example.cards[first : first + placed.span.cards]
        context = replace(example, cards=cards, port=example.port + number, part=part)
        launches[placed.name] = engine.launch(placed.case, context)
    return launches
