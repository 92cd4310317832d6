"""The model card: one marked section that describes a saved model, above any other text."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from hf_sparse.bits.views import dtype_name
from hf_sparse.checkpoint.location import CONFIG_NAME, Location
from hf_sparse.checkpoint.names import is_bookkeeping
from hf_sparse.checkpoint.payloads import find_payloads
from hf_sparse.checkpoint.reader import open_tensors
from hf_sparse.errors import warn
from hf_sparse.formats import DENSE, Stored
from hf_sparse.model.settings import CONFIG_KEY, Settings, ours_among
from hf_sparse.text import readable_size

TAG = "hf_sparse"
_START, _END = "<!-- hf_sparse: each upload rewrites this section -->", "<!-- /hf_sparse -->"
_BASE_HEADING = "## The base model's card"
_SECTION = re.compile(f"{_START}.*?{_END}\\s*(?:{_BASE_HEADING}\\s*)?", re.DOTALL)
_GENERATED = re.compile(r".*This model card has been automatically generated\.")
_LINEAGE = ("base_model", "base_model_relation")
_ONLY_TRUE_OF_THE_BASE = (*_LINEAGE, "model-index", "new_version")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_compressed(folder: Path) -> bool:
    return ours_among(_config(folder).get(CONFIG_KEY)) is not None


def has_section(card: bytes) -> bool:
    return _START.encode() in card


def build_card(
    folder: Path,
    repo_id: str,
    revision: str | None,
    own_card: str,
    base_card: str,
) -> str:
    """`own_card` is the one that the repository has. Its text beats the base model's."""
    config = _config(folder)
    settings = Settings.from_saved(config[CONFIG_KEY])
    base = settings.base_model
    (own, own_text), (inherited, base_text) = _split(own_card), _split(without_section(base_card))
    inherited = {k: v for k, v in inherited.items() if k not in _ONLY_TRUE_OF_THE_BASE}
    is_same_base = own.get("base_model", base) == base
    metadata = {"library_name": "transformers"} | (
        inherited | own if is_same_base else own | inherited
    )
    metadata["tags"] = list(dict.fromkeys([*_tags(inherited), *_tags(own), TAG]))
    if base and _HUB_NAME.fullmatch(base) and base != repo_id:
        metadata |= {"base_model": base, "base_model_relation": "quantized"}
    elif (
        _START in own_text and f"of {_mention(base)}," not in own_text
    ):  # An earlier upload set it.
        metadata = {key: value for key, value in metadata.items() if key not in _LINEAGE}

    arguments = json.dumps(repo_id) + (f", revision={json.dumps(revision)}" if revision else "")
    arguments += ", trust_remote_code=True" if config.get("auto_map") else ""
    section = _section(settings, Location(str(folder)).weight_files(), repo_id, arguments)
    before, start, rest = own_text.partition(_START)
    if start and _END in rest:
        return _join(metadata, before + section + rest.partition(_END)[2])
    if not _is_blank(own_text):
        return _join(metadata, f"{section}\n\n{own_text}")
    if not _is_blank(base_text):
        return _join(metadata, f"{section}\n\n{_BASE_HEADING}\n\n{base_text}")
    return _join(metadata, section)


def without_section(card: str) -> str:
    """The same card for a copy of the model that hf_sparse does not hold."""
    if _START not in card:
        return card
    metadata, text = _split(card)
    metadata = {key: value for key, value in metadata.items() if key not in _LINEAGE}
    metadata["tags"] = [tag for tag in _tags(metadata) if tag != TAG]
    return _join(metadata, _SECTION.sub("", text))


def read_card(path: Path | str | None) -> str:
    is_there = path is not None and Path(path).is_file()
    return Path(str(path)).read_text("utf-8-sig", errors="replace") if is_there else ""


def _section(settings: Settings, weights: list[str], repo_id: str, arguments: str) -> str:
    manifest = settings.manifest or {}
    stored = {name: entry for name, entry in manifest.items() if isinstance(entry, Stored)}
    kinds = Counter((entry.format, dtype_name(entry.matrix.dtype)) for entry in stored.values())
    rows = [f"| `{format}` | {dtype} | {count} |" for (format, dtype), count in kinds.most_common()]
    if left := len(manifest) - len(stored):
        rows.append(f"| {DENSE} | | {left} |")
    nbytes, dense = _sizes(stored, weights)
    if settings.prune:
        loss = (
            f"**This copy is lossy.** It was pruned to {settings.prune} sparsity, so its outputs "
            "differ from the base model's. Measure it on your task."
        )
    else:
        loss = "The formats are lossless: they keep the weights' values in the dtypes below."
    return "\n".join([
        _START,
        f"# {repo_id.rpartition('/')[2]}",
        "",
        f"A copy of {_mention(settings.base_model)}, compressed with `hf_sparse`. {loss}",
        "",
        f"Its weights take {readable_size(nbytes)}, {nbytes / dense:.1%} of the dense "
        f"{readable_size(dense)}, and stay compressed in memory.",
        "",
        "| Format | Dtype | Layers |",
        "|---|---|---:|",
        *rows,
        "",
        "It needs the `hf-sparse` package:",
        "",
        "```python",
        "import hf_sparse",
        f"model = hf_sparse.load({arguments})",
        "```",
        "",
        "After that import, Transformers' `from_pretrained` and `pipeline` load it too.",
        _END,
    ])  # fmt: skip


def _mention(base: str | None) -> str:
    if not base:
        return "an unnamed model"
    if _HUB_NAME.fullmatch(base):
        return f"[`{base}`](https://huggingface.co/{base})"
    # A checkpoint can say anything here, and none of it may become markup.
    return "`" + re.sub(r"[^\w .+-]", "_", base) + "`"


def _sizes(stored: dict[str, Stored], weights: list[str]) -> tuple[int, int]:
    """The bytes of the tensors in the files, and what the same tensors would take dense."""
    tensors = {key: lazy for key, lazy in open_tensors(weights).items() if not is_bookkeeping(key)}
    nbytes = dense = sum(lazy.spec.nbytes for lazy in tensors.values())
    for found in find_payloads(tensors, dict(stored)).values():
        if found.parts:  # Tied weights are there once.
            dense += found.entry.matrix.nbytes - sum(t.spec.nbytes for t in found.parts.values())
    return nbytes, dense


def _config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_NAME
    return json.loads(path.read_bytes()) if path.exists() else {}


def _is_blank(text: str) -> bool:
    """The form that Transformers makes for a new repository is blank until it is filled in."""
    if line := _GENERATED.search(text):
        form = ModelCard.from_template(ModelCardData(), model_description=line[0])
        return text.split() == form.text.split()
    return not text.strip()


def _tags(metadata: dict[str, Any]) -> list[str]:
    tags = metadata.get("tags") or []
    return list(map(str, tags if isinstance(tags, list) else [tags]))


def _split(card: str) -> tuple[dict[str, Any], str]:
    if not (block := REGEX_YAML_BLOCK.search(card)):
        return {}, card
    try:
        return dict(yaml.safe_load(block[2]) or {}), card[block.end() :]
    except (yaml.YAMLError, TypeError, ValueError):
        warn("a README.md's metadata is not YAML, so it is kept as text. Set the licence again.")
        return {}, card


def _join(metadata: dict[str, Any], text: str) -> str:
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    return f"---\n{header}---\n\n{text.strip()}\n"
