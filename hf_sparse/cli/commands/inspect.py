"""`hf-sparse inspect`."""

import json
import sys
from argparse import Namespace

from hf_sparse.cli.output import print_notes
from hf_sparse.cli.places import source_of
from hf_sparse.convert import inspect as convert


def inspect(args: Namespace) -> None:
    if args.plot:
        from hf_sparse.cli.layer_plot import draw_layers  # A missing matplotlib fails at once.
    source = source_of(args)
    sizes = convert.inspect(source, count_zeros=args.count_zeros or bool(args.plot))
    if source.adapter:
        base = source.adapter.base_name or "the model"
        print_notes([f"These are the tensors of a PEFT adapter. Inspect {base} for its own."])
    if args.plot:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        draw_layers(sizes, args.source).savefig(args.plot, dpi=120)
        print(f"Wrote {args.plot}.", file=sys.stderr)
    print(json.dumps(sizes.to_dict(), indent=2) if args.json else sizes)
