"""`hf-sparse export`."""

import json
from argparse import Namespace

from hf_sparse.cli.places import destination_of, source_of
from hf_sparse.cli.values import torch_dtype
from hf_sparse.convert import export as convert
from hf_sparse.convert.source import MERGE_FIRST
from hf_sparse.text import readable_size


def export(args: Namespace) -> None:
    source, destination = source_of(args), destination_of(args)
    source.refuse_adapter(MERGE_FIRST)
    nbytes, dense, settings = convert.export(source, destination, args.to, torch_dtype(args.dtype))
    if args.json:
        print(json.dumps({"to": args.to, "nbytes": nbytes, "dense_nbytes": dense, **settings}))
    else:
        sizes = f"{readable_size(nbytes)}, {nbytes / dense:.1%} of the dense {readable_size(dense)}"
        print(f"Wrote {args.destination} for {args.to}. Total {sizes}.")
