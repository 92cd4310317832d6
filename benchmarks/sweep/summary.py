"""Judges the outcomes, and puts them into Markdown."""

import collections
from collections.abc import Mapping, Sequence

from benchmarks.sweep.outcome import Outcome, Verdict

# A type may fail if it is here with a part of its error, and named in docs/compatibility.md.
KNOWN_REFUSALS: dict[str, str] = {}

MOST_DENSE = 0.15  # A type that leaves more of its matrices' bytes dense is listed.

_FAILURES = (Verdict.WRONG, Verdict.REFUSED, Verdict.CRASHED)


def is_acceptable(outcome: Outcome, known: Mapping[str, str] = KNOWN_REFUSALS) -> bool:
    if outcome.verdict is Verdict.REFUSED and outcome.model_type in known:
        return all(known[outcome.model_type] in error for error in outcome.details)
    return outcome.verdict not in _FAILURES


def markdown(outcomes: Sequence[Outcome]) -> str:
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    lines = ["| Result | Types |", "|---|--:|"]
    lines += [f"| {verdict.value} | {counts[verdict]} |" for verdict in Verdict]
    if failed := [outcome for outcome in outcomes if outcome.verdict in _FAILURES]:
        lines += ["", "| Type | Result | Known | First fault |", "|---|---|---|---|"]
        lines += map(_row, failed)
    if dense := [outcome for outcome in outcomes if dense_share(outcome) > MOST_DENSE]:
        lines += ["", f"| Over {MOST_DENSE:.0%} dense | Of its matrices | Why |", "|---|--:|---|"]
        lines += map(_dense_row, dense)
    return "\n".join(lines)


def dense_share(outcome: Outcome) -> float:
    return sum(outcome.dense_shares.values())


def _dense_row(outcome: Outcome) -> str:
    shares = collections.Counter(outcome.dense_shares).most_common()
    reasons = "; ".join(f"{why} ({share:.0%})" for why, share in shares if share >= 0.005)
    return f"| `{outcome.model_type}` | {dense_share(outcome):.0%} | {reasons} |"


def _row(outcome: Outcome) -> str:
    known, fault = "yes" if is_acceptable(outcome) else "no", outcome.details[0].replace("|", "\\|")
    return f"| `{outcome.model_type}` | {outcome.verdict.value} | {known} | {fault} |"
