"""How the trial of one model type ended."""

import dataclasses
import enum


class Verdict(str, enum.Enum):
    IDENTICAL = "identical"
    SAME_TENSORS = "same tensors, but not run"
    REFUSED = "refused loudly"
    WRONG = "silently wrong"
    CRASHED = "crashed or hung"
    NOTHING_COMPRESSED = "nothing to compress"
    NOT_BUILT = "not built small"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`details` has the differences and errors, each with its step, or else why it was not run.

    `dense_shares` has the share of the matrices' bytes that stay dense with `embeddings=True`,
    for each reason. They are those of the type's default config, at its full size, if that can be
    built. `calls` names the methods whose outputs were compared.
    """

    model_type: str
    verdict: Verdict
    details: tuple[str, ...] = ()
    model_class: str = ""
    calls: tuple[str, ...] = ()
    dense_shares: dict[str, float] = dataclasses.field(default_factory=dict)
