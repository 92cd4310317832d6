"""`hf-sparse compress`."""

from argparse import Namespace

from hf_sparse.cli.output import announce, files_in_words, print_notes, warn_of_loss
from hf_sparse.cli.places import destination_of, repository_of, source_of
from hf_sparse.cli.recipes import recipe_for
from hf_sparse.cli.values import torch_dtype
from hf_sparse.convert import compress as convert
from hf_sparse.model.settings import Settings
from hf_sparse.pruning.methods import MAGNITUDE


def compress(args: Namespace) -> None:
    recipe = recipe_for(args)
    if recipe.method not in (None, MAGNITUDE) or bool(recipe.method) == (recipe.sparsity is None):
        raise ValueError(
            f"{args.config} is for `hf-sparse prune`. compress prunes only by magnitude, with a "
            "line such as `prune: 0.5`."
        )
    settings = Settings(
        recipe.format, recipe.targets, recipe.ignore, recipe.overrides, prune=recipe.sparsity
    )
    source, dtype = source_of(args), torch_dtype(recipe.dtype)
    repo_id = repository_of(args, source)
    result = convert.compress(
        source, destination_of(args), settings, recipe.embeddings, dtype, args.verify
    )
    if source.adapter:
        base = source.adapter.base_name or "the model"
        note = (
            f"{args.source} is a PEFT adapter, so only its own files are compressed. PEFT needs "
            "them decompressed, and hf_sparse.load does not. For a smaller model, compress "
            f"{base}: the adapter fits the result."
        )
        print_notes([note])
    if_exact = f"Decompressing gives back {files_in_words(result.files)} byte for byte."
    announce(args, result, if_exact, repo_id)
    if recipe.sparsity:
        warn_of_loss(args)
