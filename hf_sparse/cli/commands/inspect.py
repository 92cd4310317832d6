"""`hf-sparse inspect`."""

import json
import sys
from argparse import Namespace

from hf_sparse.cli.layer_table import estimate_table, grouped_table
from hf_sparse.cli.output import print_notes
from hf_sparse.convert import inspect as convert
from hf_sparse.convert.preview import PreviewedSource


def inspect(args: Namespace) -> None:
    if args.plot:
        from hf_sparse.cli.layer_plot import draw_layers  # A missing matplotlib fails at once.
    source = PreviewedSource(
        args.source, args.trust_remote_code, args.base, args.revision, args.subfolder
    )
    sizes, estimate, notes = convert.inspect(source, args.count_zeros or bool(args.plot))
    print_notes(notes)
    if source.adapter:
        base = source.adapter.base_name or "the model"
        print_notes([f"These are the tensors of a PEFT adapter. Inspect {base} for its own."])
    if args.plot:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        draw_layers(sizes, args.source).savefig(args.plot, dpi=120)
        print(f"Wrote {args.plot}.", file=sys.stderr)
    if args.json:
        result = sizes.to_dict()
        if estimate:
            result["totals"]["estimated_nbytes"] = estimate.default.nbytes
            result |= estimate.to_dict()
        print(json.dumps(result, indent=2))
        return
    print(sizes if args.all else grouped_table(sizes))
    if estimate:
        print(f"\n{estimate_table(estimate)}")
