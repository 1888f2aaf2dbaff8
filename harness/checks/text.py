"""The text that the checks send: a made-up story, the same on every host.

Recorded references hold logprobs of this text, so a change here needs a new `references.data.FORMAT`.
"""

import random
from collections.abc import Iterator
from itertools import chain, islice

_PEOPLE = ["Anna", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivan", "Julia", "Kofi", "Lena"]
_PLACES = ["the harbour", "the old mill", "the market", "the library", "the north bridge", "the school"]
_GOODS = ["apples", "books", "candles", "letters", "maps", "nails", "ropes", "tickets", "blankets"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_SENTENCES = [
    "On {day}, {person} carried {count} {goods} from {place} to {elsewhere}.",
    "{person} asked {other} why there were no {goods} left at {place}.",
    "Because it rained on {day}, {person} stayed at {place} and counted the {goods}.",
    "{person} paid {count} coins for the {goods}, which {other} thought was too much.",
    "The road from {place} to {elsewhere} takes {count} minutes on foot.",
    "{person} wrote to {other} that the {goods} would not arrive before {day}.",
    "When {person} reached {place}, {other} had already sold {count} {goods}.",
]

PLAIN_WORDS = "onto the mill"


def document(words: int) -> str:
    """Return a text of this many words. A shorter document is the beginning of a longer one."""
    endless = chain.from_iterable(sentence.split() for sentence in _sentences(0))
    return " ".join(islice(endless, words))


def openings(count: int) -> list[str]:
    """Return sentences that are cut off after two to seven words."""
    sentences = islice(_sentences(1), count)
    return [" ".join(sentence.split()[: 2 + index % 6]) for index, sentence in enumerate(sentences)]


def _sentences(seed: int) -> Iterator[str]:
    generator = random.Random(seed)

    def pick(words: list[str]) -> str:
        # Only random() itself is promised to give the same numbers in every Python.
        return words[int(generator.random() * len(words))]

    while True:
        yield pick(_SENTENCES).format(
            person=pick(_PEOPLE),
            other=pick(_PEOPLE),
            place=pick(_PLACES),
            elsewhere=pick(_PLACES),
            goods=pick(_GOODS),
            day=pick(_DAYS),
            count=2 + int(generator.random() * 40),
        )
