"""What the commands that write a model say at the end."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from hf_sparse.convert.inspect import survey
from hf_sparse.convert.source import Source
from hf_sparse.hub.repository import publish
from hf_sparse.text import readable_size


def announce(args: Namespace, repo_id: str | None = None, **more_json: Any) -> None:
    """Says what the destination holds, and uploads it."""
    sizes = survey(Source(args.destination, args.trust_remote_code).checkpoint)
    if not args.json:
        told = (
            sizes.summary() if sizes.compressed_layers else f"Dense, {readable_size(sizes.nbytes)}."
        )
        print(f"Wrote {args.destination}. {told}", flush=True)
    if repo_id:
        more_json["url"] = publish(Path(args.destination), repo_id)
    if args.json:
        print(json.dumps(sizes.to_dict() | more_json, indent=2))
    elif repo_id:
        print(f"Uploaded it to {more_json['url']}")


def warn_of_loss(args: Namespace) -> None:
    print(
        "Pruning is lossy. SmolLM2-135M's perplexity rises from 23 to between 30 (refine) and 319 "
        "(magnitude) at half zeros, and to between 40 and 1635 at 2:4. Measure yours: "
        f"hf-sparse eval {args.destination} --text FILE --baseline {args.source}",
        file=sys.stderr if args.json else sys.stdout,
    )
