"""The errors for files that disagree with their model's config."""

import torch

from hf_sparse.errors import CheckpointError


def untied_error(group: tuple[str, ...]) -> CheckpointError:
    return CheckpointError(
        f"The config ties {' and '.join(group)}, but they differ in the checkpoint. Leave "
        "them dense, or name none of them and pass embeddings=True."
    )


def check_shape(name: str, found: torch.Size, expected: torch.Size) -> None:
    if found != expected:
        raise CheckpointError(
            f"{name} has shape {list(found)} in the checkpoint, but config.json asks for "
            f"{list(expected)}. Use the config that belongs to these weights. A layer can be "
            "replaced, with ignore_mismatched_sizes=True, only if it is dense (see ignore)."
        )
