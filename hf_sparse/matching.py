"""Regular expressions from a checkpoint, which may be written never to finish."""

import regex

from hf_sparse import limits
from hf_sparse.errors import CheckpointError


def matches(pattern: str, name: str, whole: bool) -> bool:
    limits.check_limit(
        "Characters in a pattern of config.json", len(pattern), limits.PATTERN_CHARACTERS
    )
    try:
        if regex.search(r"\{[\d,]*\d{4}|\}.*\}.*\}", pattern):  # Compiling writes repeats out.
            raise TimeoutError("it repeats too often")
        match = regex.fullmatch if whole else regex.match
        return match(pattern, name, timeout=limits.PATTERN_SECONDS) is not None
    except (TimeoutError, RecursionError, regex.error) as error:
        raise CheckpointError(
            f"The pattern {pattern[:80]!r} in config.json is damaged ({error}), so {name} cannot "
            "be read. Restore the file."
        ) from error
