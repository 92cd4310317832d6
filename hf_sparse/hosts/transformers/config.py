"""`SparseConfig`: what to compress, and how."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_sparse import limits
from hf_sparse.checkpoint.manifest import Manifest, manifest_from_json, manifest_to_json
from hf_sparse.errors import CheckpointError
from hf_sparse.formats import AUTO, check_format_name
from hf_sparse.nn.functional import EXACT, check_matmul
from hf_sparse.patterns import parse_sparsity

QUANT_METHOD = "hf_sparse"
REGEX_PREFIX = "re:"
UNVERIFIED = ("unverified",)  # A tuple, which no config.json can hold.


@register_quantization_config(QUANT_METHOD)
class SparseConfig(QuantizationConfigMixin):
    """Pass as `quantization_config` to `from_pretrained` to compress a model while it loads.

    A pattern is a class name, a module's full name, or "re:" and a regular expression that
    matches from the start of that name.

    Args:
        format: A format's name, or "auto" for the smallest that fits each weight.
        targets: Patterns for the layers to compress. By default Linear and Conv1D layers
            and fused experts, except the output head.
        ignore: Patterns for layers to leave alone. Beats `targets` and `overrides`.
        overrides: Pattern to format, for single layers. The first match wins.
        embeddings: Also compress the embeddings and the output head.
        prune: A pattern, such as 0.5 or "2:4": prune each target by magnitude. This is lossy.
        matmul: "exact" or "fused". Never saved.
    """

    def __init__(
        self,
        format: str = AUTO,
        targets: str | Iterable[str] | None = None,
        ignore: str | Iterable[str] | None = None,
        overrides: Mapping[str, str] | None = None,
        embeddings: bool = False,
        prune: float | str | None = None,
        matmul: str = EXACT,
    ) -> None:
        if not isinstance(embeddings, bool):
            raise TypeError(f"embeddings must be True or False, but is {embeddings!r}.")
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides must map patterns to formats, but is {overrides!r}.")
        self.quant_method = QUANT_METHOD  # type: ignore[assignment]
        self.format = check_format_name(format)
        self.targets = None if targets is None else _check_patterns("targets", targets)
        self.ignore = _check_patterns("ignore", ignore or ())
        self.overrides = {key: check_format_name(name) for key, name in (overrides or {}).items()}
        _check_patterns("overrides", self.overrides)
        self.embeddings = embeddings
        self.prune = None if prune is None else parse_sparsity(prune).setting
        self.matmul = check_matmul(matmul)
        self.manifest: Manifest | None = None  # Set once there are weights to describe.
        self.base_model: str | None = None  # Likewise. The model card names it.
        # The only way to reach the quantizer is through its config. These are never saved.
        self._verifies = True  # Whether loading checks the checksums.
        self._spill_folder: Path | None = None  # Where to keep weights in place of memory.
        self._untied: list[str] = []  # For tensors that come without files.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SparseConfig) and vars(self) == vars(other)

    def to_dict(self) -> dict[str, Any]:
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        del public["matmul"], public["manifest"]
        saved = copy.deepcopy(public)
        if self.base_model is None:
            del saved["base_model"]
        # Pairs, because their order matters and config.json is written with sorted keys.
        saved["overrides"] = [list(pair) for pair in self.overrides.items()]
        if self.manifest is not None:
            saved["manifest"] = manifest_to_json(self.manifest)
        return saved

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        # First, so that a newer checkpoint is called that, whatever its settings are.
        manifest = manifest_from_json(settings.pop("manifest")) if "manifest" in settings else None
        base_model, verify = settings.pop("base_model", None), settings.pop("verify", True)
        try:
            settings["overrides"] = dict(settings.get("overrides") or {})
            config = cls(**settings)
        except (TypeError, ValueError) as error:
            if manifest is None:
                raise
            raise CheckpointError(
                f"quantization_config in config.json is damaged ({error}) Restore the file, or "
                "upgrade hf_sparse."
            ) from error
        config._verifies = verify != UNVERIFIED
        config.manifest, config.base_model = manifest, str(base_model) if base_model else None
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config


def saved_settings(config: Any) -> dict[str, Any] | None:
    """The `SparseConfig` in a model's config, as a dict, or None if it has none."""
    saved = getattr(config, "quantization_config", None)
    if isinstance(saved, SparseConfig):
        return saved.to_dict()
    return saved if isinstance(saved, dict) and saved.get("quant_method") == QUANT_METHOD else None


def _check_patterns(argument: str, patterns: str | Iterable[str]) -> list[str]:
    is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    checked: list[Any] = [patterns] if is_one else list(patterns)
    for pattern in checked:
        if not isinstance(pattern, str):
            raise TypeError(f'{argument} takes a list of names such as "Linear", not {pattern!r}.')
        if len(pattern) > limits.PATTERN_CHARACTERS:
            raise ValueError(f"A pattern in {argument} is too long. Split it into several.")
        if pattern.startswith(REGEX_PREFIX):
            try:
                re.compile(pattern.removeprefix(REGEX_PREFIX))
            except re.error as error:
                raise ValueError(
                    f"{pattern!r} in {argument} is not a regular expression ({error}). "
                    'One that works looks like "re:.*mlp.*".'
                ) from None
    return sorted(checked) if isinstance(patterns, set) else checked
