"""Generate identifiers with their shortened forms, one `get_nxt_con<TAB>get_next_connection` to a line."""

from __future__ import annotations

import argparse
import random
import re
import zlib
from collections import Counter, defaultdict
from pathlib import Path

from ..outputs import out, write_metrics
from .words import ADJECTIVES, CUSTOMARY, TOPICS, VERBS

Pair = tuple[str, str]


def shorten(word: str, chance: random.Random) -> str:
    if word in CUSTOMARY and chance.random() < 0.5:
        return CUSTOMARY[word]
    consonants = word[0] + re.sub("[aeiou]", "", word[1:])
    return chance.choice([word, word[:3], word[:3], word[:4], consonants[:3], consonants[:4], consonants])


def invent(chance: random.Random) -> Pair:
    words = [chance.choice(kind.split()) for kind in (VERBS, ADJECTIVES) if chance.random() < 0.5]
    words += chance.sample(chance.choice(list(TOPICS.values())).split(), chance.choice([2, 2, 3]))
    return "_".join(shorten(word, chance) for word in words), "_".join(words)


def generate(count: int, seed: int) -> tuple[list[Pair], list[Pair]]:
    """`count` pairs to train on and a tenth as many held out. No full name is in both."""
    chance = random.Random(seed)
    training: list[Pair] = []
    held_out: list[Pair] = []
    wanted = max(count // 10, 1)
    while len(training) < count or len(held_out) < wanted:
        pair = invent(chance)
        (training if zlib.crc32(pair[1].encode()) % 10 else held_out).append(pair)
    return training[:count], held_out[:wanted]


def lookup_accuracy(training: list[Pair], held_out: list[Pair]) -> float:
    """The score to beat: whole names restored by taking each part's most common word, ignoring the others."""
    seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for short, full in training:
        for part, word in zip(short.split("_"), full.split("_"), strict=True):
            seen[part][word] += 1
    table = {part: words.most_common(1)[0][0] for part, words in seen.items()}
    right = sum([table.get(part) for part in short.split("_")] == full.split("_") for short, full in held_out)
    return right / len(held_out)


def read(path: Path) -> list[Pair]:
    rows = (line.partition("\t") for line in path.read_text().splitlines())
    return [(short, full) for short, _, full in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    training, held_out = generate(options.names, options.seed)
    for name, pairs in (("training.tsv", training), ("held-out.tsv", held_out)):
        out(name).write_text("".join(f"{short}\t{full}\n" for short, full in pairs))
    write_metrics(
        training=len(training), held_out=len(held_out), lookup_accuracy=lookup_accuracy(training, held_out)
    )


if __name__ == "__main__":
    main()
