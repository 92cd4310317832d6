"""`hf-sparse decompress`."""

from argparse import Namespace

from hf_sparse.cli.output import announce, files_in_words
from hf_sparse.cli.places import destination_of, source_of
from hf_sparse.convert import decompress as convert


def decompress(args: Namespace) -> None:
    source = source_of(args)
    if source.adapter and not source.adapter.is_compressed:
        source.refuse_adapter(
            "It is not compressed. Give that model, and the adapter fits the result."
        )
    result = convert.decompress(source, destination_of(args))
    announce(args, result, f"That is {files_in_words(result.files)}, byte for byte.")
