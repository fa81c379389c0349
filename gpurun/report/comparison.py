"""A comparison of two runs or revisions, for a terminal and in Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gpurun.lang.values import is_number
from gpurun.report.document import VERDICT_TONES, Block, Grid, Tone, Words, capped
from gpurun.report.markdown import markdown
from gpurun.report.terminal.layout import BLANK, Part, Topic
from gpurun.report.wording import case_text, count, interval_text, microseconds, times, value_text
from gpurun.review.compare import Change, Comparison, MetricPair

_MOST_REMARKS, _MOST_METRICS = 20, 200
#: So many rows of each table are shown on a terminal, and all that got slower.
_BRIEF_ROWS = 60


def _row(change: Change, first: bool) -> list[str | Words]:
    tails = change.before_p95_us, change.after_p95_us
    return [
        change.phase if first else "",
        case_text(change.case) if first and change.case else "",
        change.variant if change.was == change.variant else f"{change.was} → {change.variant}",
        microseconds(change.before_us),
        microseconds(change.after_us),
        times(change.speedup),
        interval_text(change.speedup_low, change.speedup_high),
        Words(change.verdict + " (unchecked)" * (not change.checked), VERDICT_TONES.get(change.verdict, "")),
        Words(" → ".join(microseconds(us) for us in tails if us) if all(tails) else "", "quiet"),
    ]


def _metric(pair: MetricPair) -> list[str | Words]:
    numbers = is_number(pair.before) and is_number(pair.after)
    change = "" if pair.before == pair.after else "changed"
    if change and numbers and pair.before:
        change = f"{(pair.after - pair.before) / abs(pair.before):+.2%}"
    sides = ("" if value is None else value_text(value, 40) for value in (pair.before, pair.after))
    return [pair.phase, pair.name, *sides, change]


def _remarks(texts: tuple[str, ...], tone: Tone) -> list[Block]:
    rest = [f"… and {len(texts) - _MOST_REMARKS} more; --json lists them all"] * (len(texts) > _MOST_REMARKS)
    return [Words(text, tone) for text in (*texts[:_MOST_REMARKS], *rest)]


def verdict(comparison: Comparison) -> Words:
    tally = Counter(change.verdict for change in comparison.changes).most_common()
    parts = [f"{number} {found}" for found, number in tally]
    parts += [f"{len(comparison.broken)} broken"] * bool(comparison.broken)
    if comparison.regressed:
        return Words(f"Regression: {', '.join(parts)}.", "bad")
    told = f"No regression found: {', '.join(parts) or 'no timings were compared'}."
    return Words(told, "warn" if _doubts(comparison) else "good")


def _where(change: Change) -> str:
    return f" on {case_text(change.case)}" * bool(change.case) + f" ({change.phase})"


def _doubts(comparison: Comparison) -> list[Block]:
    """How bad the worst of the open verdicts could be, unless it can only be a gain."""
    lows = [(one.speedup_low, one) for one in comparison.changes if one.verdict == "inconclusive"]
    open_ = [(low, one) for low, one in lows if low and low * (1 + one.margin) < 1]
    if comparison.regressed or not open_:
        return []
    low, change = min(open_, key=lambda pair: pair[0])
    remedy = "A larger `budget`" if comparison.run_id else "`compare --base`"
    return [
        Words(
            f"{change.variant} may take up to {1 / low - 1:.1%} longer{_where(change)}. {remedy} sees more."
        )
    ]


def _best_first(changes: Sequence[Change], most: int) -> list[Change]:
    """Within each case. Of too many, the clearest changes stay, and every regression."""
    places = {place: at for at, place in enumerate(dict.fromkeys((c.phase, repr(c.case)) for c in changes))}
    telling = sorted(changes, key=lambda c: (c.verdict != "slower", c.verdict != "faster", -c.speedup))
    kept = telling[: max(most, sum(change.verdict == "slower" for change in changes))]
    return sorted(kept, key=lambda change: (places[change.phase, repr(change.case)], -change.speedup))


def _body(comparison: Comparison, *, brief: bool) -> list[Block]:
    changes = _best_first(comparison.changes, _BRIEF_ROWS if brief else len(comparison.changes))
    blocks = list[Block]()
    blocks.append(Words(f"Before: {comparison.a}. After: {comparison.b}.", "quiet"))
    if comparison.run_id:
        blocks.append(Words(f"{comparison.oracle or ''} Run {comparison.run_id}.".strip(), "quiet"))
    if changes:
        places = [(change.phase, change.case) for change in changes]
        rows = [_row(change, i == 0 or places[i] != places[i - 1]) for i, change in enumerate(changes)]
        header = (
            "Phase",
            "Case",
            "Variant",
            "Before",
            "After",
            "Speed-up",
            "95% interval",
            "Verdict",
            "Tail (p95)",
        )
        skip = len({change.phase for change in changes}) == 1
        if brief:  # One label, which can stand above its rows.
            rows = [["", " ".join(filter(None, map(str, row[skip:2]))), *row[2:]] for row in rows]
            skip = True
        figures = [at - skip for at in (3, 4, 5, 6, 8)]
        blocks += capped(
            Grid(header[skip:], [row[skip:] for row in rows], figures, 3 - skip, header[-1:]), len(rows)
        )
        if rest := len(comparison.changes) - len(changes):
            blocks.append(Words(f"… and {rest:,} more, none of them slower; --json lists them all.", "quiet"))
        margins = " or ".join(f"{margin * 100:g}%" for margin in sorted({one.margin for one in changes}))
        blocks.append(Words(f"Within {margins} is equivalent.", "quiet"))
    pairs = sorted(comparison.metrics, key=lambda pair: pair.before == pair.after)
    same = sum(pair.before == pair.after for pair in pairs) if brief else 0
    if pairs := pairs[: len(pairs) - same]:
        titles = ("Phase", "Metric", "Before", "After", "Change")
        blocks += capped(
            Grid(titles, list(map(_metric, pairs)), (2, 3, 4), keys=2),
            _BRIEF_ROWS if brief else _MOST_METRICS,
        )
    blocks += [Words(f"{count(same, 'metric')} did not change.", "quiet")] * bool(same)
    blocks += _remarks(comparison.notes, "warn") + _remarks(comparison.unmatched, "quiet")
    return blocks + _remarks(comparison.broken, "bad")


def comparison_parts(comparison: Comparison) -> list[Part]:
    worst = [
        Words(f"{change.variant} takes {1 / change.speedup - 1:.1%} longer{_where(change)}.")
        for change in sorted(comparison.changes, key=lambda change: change.speedup)
        if change.verdict == "slower"
    ]
    return [
        *_body(comparison, brief=True),
        BLANK,
        Topic(verdict(comparison), [*worst[:3], *_doubts(comparison)]),
    ]


def comparison_markdown(comparison: Comparison) -> str:
    return markdown([verdict(comparison), *_doubts(comparison), *_body(comparison, brief=False)])
