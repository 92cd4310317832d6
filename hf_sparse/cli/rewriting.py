"""The steps shared by the commands that read one model and write another."""

import copy
import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from hf_sparse.cli.destination import check_destination
from hf_sparse.cli.publishing import publish
from hf_sparse.cli.source import Source, describe_unused
from hf_sparse.errors import CheckpointError, warn
from hf_sparse.integration.config import saved_settings
from hf_sparse.integration.files import WEIGHTS_KEY
from hf_sparse.integration.reverting import saved_tensors
from hf_sparse.integration.surveying import survey
from hf_sparse.integration.transcoding import has_compressed_ends
from hf_sparse.interop.tensors import Tensors, main_dtype


def _refuse_quantized(source: Source) -> None:
    config = source.checkpoint.config
    if getattr(config, "quantization_config", None) and not saved_settings(config):
        raise CheckpointError(f"{source.name} is quantized. Start from the dense model.")


def shard_bytes(args: Namespace) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])B", args.max_shard_size.upper())):
        raise ValueError(f"--max-shard-size is {args.max_shard_size!r}. Give a size such as 5GB.")
    return int(float(size[1]) * 1000 ** " KMGT".index(size[2]))


def open_source(args: Namespace) -> Source:
    """Raises now for whatever would stop the result from being written."""
    inner = Path(args.source, (args.subfolder or "").strip("/"))
    check_destination(str(inner), Path(args.destination), args.force)
    if args.base:
        check_destination(args.base, Path(args.destination), args.force)
    shard_bytes(args)
    source = Source.of(args)
    _refuse_quantized(source)
    source.companions  # noqa: B018 (downloads them)
    source.warn_of_left_behind()
    return source


def refuse_native(source: Source) -> None:
    if saved_settings(source.checkpoint.config):
        raise CheckpointError(f"{source.name} is already compressed. Decompress it first.")


def wants_embeddings(asked: bool | None, source: Source) -> bool:
    return has_compressed_ends(source.checkpoint) if asked is None else asked


def open_original(source: Source, cast: str | None, **kwargs: Any) -> Any:
    model, unused = source.original(cast, **kwargs)
    if unused:
        warn(describe_unused(model, unused))
    return model


def warn_of_loss(args: Namespace) -> None:
    print(
        "Pruning is lossy. At half zeros SmolLM2-135M's perplexity rises from 23 to between 30 "
        "(refine) and 319 (magnitude). Measure yours: "
        f"hf-sparse eval {args.destination} --text FILE --baseline {args.source}",
        file=sys.stderr if args.json else sys.stdout,
    )


def as_flags(message: str) -> str:
    """Rewrites a remedy given as Python arguments for the command line."""
    message = message.replace("dtype=torch.", "--dtype ")
    return re.sub(r'\b(format|prune|ignore)=\[?"([^"]+)"\]?', r"--\1 \2", message)


def save(model: Any, source: Source, args: Namespace, folder: Path) -> None:
    has_own = model.can_generate() and GENERATION_CONFIG_NAME in source.companions
    if has_own:  # The file is copied, since Transformers loads some that it refuses to save.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, max_shard_size=shard_bytes(args))
    if has_own:
        (folder / GENERATION_CONFIG_NAME).unlink()
    source.copy_companions(folder)


def announce(args: Namespace, repo_id: str | None = None, **more_json: Any) -> None:
    """Says what the destination holds, and uploads it."""
    sizes = survey(Source(args.destination, args.trust_remote_code).checkpoint)
    if not args.json:
        print(f"Wrote {args.destination}. {sizes.summary()}", flush=True)
    if repo_id:
        more_json["url"] = publish(Path(args.destination), repo_id)
    if args.json:
        print(json.dumps(sizes.to_dict() | more_json, indent=2))
    elif repo_id:
        print(f"Uploaded it to {more_json['url']}")


def dense_tensors(source: Source) -> Tensors:
    """Under the names that `save_pretrained` gives, since other readers rename nothing."""
    checkpoint, outline = source.checkpoint, source.checkpoint.outline
    used = {key: lazy for key, lazy in checkpoint.tensors.items() if outline.saved_name(key)}
    outline.check_complete(used, source.name)
    if unused := checkpoint.unused:
        warn(describe_unused(outline.model, unused))
    return saved_tensors(used, outline)


def dense_config(source: Source, tensors: Tensors) -> Any:
    config = copy.deepcopy(source.checkpoint.config)
    config.architectures = config.architectures or [type(source.checkpoint.outline.model).__name__]
    dtype = main_dtype(tensors.values())
    for part in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        vars(part).pop("quantization_config", None)
        vars(part).pop(WEIGHTS_KEY, None)
        part.dtype = dtype
    return config
