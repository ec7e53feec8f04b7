"""The facts and strings that are planted in a document, and the questions on them. A seeded generator draws them."""

import re
from random import Random
from string import ascii_uppercase, digits
from typing import NamedTuple

NAMES = (
    "Alice Amir Anna Boris Bruno Carla Chen Clara Daniel Diego Elena Emma Farid Felix Grace Hans Helen Igor Irene Jamal"
    " Julia Karl Kenji Laura Leila Marco Maria Nadia Nina Omar Oscar Pablo Priya Rosa Sofia Stefan Tara Victor Wendy"
)
MOST_FACTS = 80
"""With this many facts, each relation has one for each of its values."""


class Relation(NamedTuple):
    """The first three fields take a name. Neither the question nor the cue repeats the fact's wording."""

    fact: str
    question: str
    cue: str
    values: str


RELATIONS = (
    Relation(
        "{} is a",
        "What is {}'s job?",
        "{} works as a",
        "baker dentist farmer lawyer nurse pilot plumber tailor teacher waiter",
    ),
    Relation(
        "{} lives in",
        "Which city is {}'s home?",
        "{}'s home is in",
        "Berlin Boston Cairo Dublin Lisbon Madrid Moscow Oslo Sydney Tokyo",
    ),
    Relation(
        "{} keeps a",
        "Which animal is {}'s pet?",
        "{}'s pet is a",
        "donkey duck frog goat lizard parrot pony rabbit snake turtle",
    ),
    Relation(
        "{} plays the",
        "Which instrument is {}'s?",
        "{}'s instrument is the",
        "banjo cello clarinet drum flute guitar harp piano trumpet violin",
    ),
    Relation(
        "{} speaks",
        "Which language does {} know?",
        "{} knows",
        "Arabic Danish Dutch Finnish Greek Hindi Korean Polish Swedish Turkish",
    ),
    Relation(
        "{} loves eating",
        "What is {}'s favorite food?",
        "{}'s favorite food is",
        "bacon cheese grapes honey noodles olives pizza rice salmon soup",
    ),
    Relation(
        "{} competes in",
        "What is {}'s sport?",
        "{}'s sport is",
        "baseball boxing cricket cycling golf hockey rugby skiing swimming tennis",
    ),
    Relation(
        "{} was born in",
        "Which month has {}'s birthday?",
        "{}'s birthday is in",
        "January February April June July August September October November December",
    ),
)


class Question(NamedTuple):
    text: str
    cue: str
    """A reply that starts with these words must go on with exactly `answer`."""
    answer: str


class Fact(NamedTuple):
    sentence: str
    question: Question


def draw_facts(count: int, rng: Random) -> list[Fact]:
    """The facts of one relation differ in both name and value, so each is a distractor for the others."""
    facts = []
    for index, relation in enumerate(RELATIONS):
        share = len(range(index, count, len(RELATIONS)))
        names, values = rng.sample(NAMES.split(), share), rng.sample(relation.values.split(), share)
        for name, value in zip(names, values, strict=True):
            question = Question(relation.question.format(name), relation.cue.format(name), f" {value}")
            facts.append(Fact(f"{relation.fact.format(name)} {value}.", question))
    return rng.sample(facts, count)


def draw_strings(count: int, rng: Random) -> list[Fact]:
    """A key's first group is given, so that the probe tests recall of a string, and not matching it to a name."""
    strings = []
    for name in rng.sample(NAMES.split(), count):
        given, recalled = ("".join(rng.choices(ascii_uppercase + digits, k=size)) for size in (3, 8))
        cue = f"{name}'s key is {given}"
        strings.append(Fact(f"{cue} {recalled}.", Question("", cue, f" {recalled}")))
    return strings


def is_right(reply: str, expected: str) -> bool:
    """Return whether `expected` is the first of its relation's values that a free reply names."""
    [values] = [relation.values.split() for relation in RELATIONS if expected in relation.values.split()]
    named = re.search(rf"\b({'|'.join(values)})", reply, re.IGNORECASE)
    return named is not None and named[0].lower() == expected.lower()
