"""The patterns that choose layers: a name, a class's name, or "re:" and a regular expression.

This is compressed-tensors' rule. A pattern may come from a checkpoint and be written never to
finish, so every match has a limit on its time.
"""

import functools
from collections.abc import Iterable

import regex

from hf_sparse import limits
from hf_sparse.errors import CheckpointError

REGEX_PREFIX = "re:"

# Compiling writes a repeat out in full, and cannot be given a time limit.
_HUGE_REPEAT = regex.compile(r"\{[\d,]*\d{4}|\}[^{]*\)\{.*\}[^{]*\)\{")


def check_pattern(pattern: str, argument: str) -> None:
    """Raises ValueError unless it can be matched. `argument` says where it was given."""
    if len(pattern) > limits.PATTERN_CHARACTERS:
        raise ValueError(f"A pattern in {argument} is too long. Split it into several.")
    if pattern.startswith(REGEX_PREFIX):
        try:
            _compiled(pattern.removeprefix(REGEX_PREFIX))
        except (regex.error, RecursionError) as error:
            raise ValueError(
                f"{pattern!r} in {argument} is not a regular expression ({error}). "
                'One that works looks like "re:.*mlp.*".'
            ) from None


def matches(pattern: str, name: str, layer: object = None) -> bool:
    """A regular expression matches from the start of `name`. A class may be a base of `layer`'s."""
    if pattern.startswith(REGEX_PREFIX):
        return matches_regex(pattern.removeprefix(REGEX_PREFIX), name)
    classes = () if layer is None else type(layer).__mro__
    return pattern == name or any(pattern == cls.__name__ for cls in classes)


def matching(patterns: Iterable[str], weight: str, layer: object = None) -> list[str]:
    """The patterns that choose a weight, by its layer's name or, as for experts, by its own."""
    names = {weight.rpartition(".")[0], weight.removesuffix(".weight")}
    return [p for p in patterns if any(matches(p, name, layer) for name in names)]


def matches_regex(expression: str, name: str, whole: bool = False) -> bool:
    limits.check_limit(
        "Characters in a pattern of config.json", len(expression), limits.PATTERN_CHARACTERS
    )
    try:
        compiled = _compiled(expression)
        match = compiled.fullmatch if whole else compiled.match
        return match(name, timeout=limits.PATTERN_SECONDS) is not None
    except (TimeoutError, RecursionError, regex.error) as error:
        raise CheckpointError(
            f"The pattern {expression[:80]!r} cannot be matched against {name} ({error}). Simplify "
            "it. If it is from a checkpoint's config.json, that file is damaged: restore it."
        ) from error


@functools.lru_cache(1024)
def _compiled(expression: str) -> regex.Pattern[str]:
    if _HUGE_REPEAT.search(expression):
        raise regex.error("it repeats too often")
    return regex.compile(expression)
