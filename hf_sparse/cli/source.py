"""Opens the model that a command names, without changing or inventing any weight."""

import functools
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import HFValidationError, validate_repo_id

from hf_sparse.bits.views import dtype_name
from hf_sparse.cli.destination import companions_of, copy_companions
from hf_sparse.errors import CheckpointError
from hf_sparse.formats import Spec
from hf_sparse.integration.checkpoint import Checkpoint, open_checkpoint
from hf_sparse.integration.files import Location, read_specs
from hf_sparse.integration.loading import load_checkpoint
from hf_sparse.integration.selection import linear_layers
from hf_sparse.integration.transcoding import main_dtype
from hf_sparse.text import plain


def choose_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU here. Pass --device cpu.")
    return device


class Source:
    """`base` is a model that gives the config, and any other file that this one lacks."""

    def __init__(
        self,
        name: str,
        trust_remote_code: bool = False,
        base: str | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        self.name, self._trusted, self._base = name, trust_remote_code, base
        if revision and Path(name).exists():
            raise ValueError(f"{name} is on this disk, and has no revisions. Leave out --revision.")
        place = {"revision": revision, "subfolder": (subfolder or "").strip("/")}
        self.place: dict[str, Any] = {key: value for key, value in place.items() if value}
        self.checkpoint = self._open_checkpoint()

    @classmethod
    def of(cls, args: Namespace) -> "Source":
        return cls(args.source, args.trust_remote_code, args.base, args.revision, args.subfolder)

    def _open_checkpoint(self) -> Checkpoint:
        subfolder, is_local = self.place.get("subfolder", ""), Path(self.name).exists()
        path = Path(self.name, subfolder)
        arguments = {"trust_remote_code": self._trusted, **self.place}
        if self._base:
            base = Source(self._base, self._trusted).checkpoint.config
            vars(base).pop("quantization_config", None)
            arguments["config"] = base
        is_model = path.suffix == ".safetensors" or any(
            any(path.glob(pattern)) for pattern in ("config.json", "*.safetensors", "*.pkl")
        )
        if is_local and not is_model:
            raise CheckpointError(
                f"{path} is not a folder with a config.json. Give a model's folder."
            )
        try:
            if not is_local:
                validate_repo_id(self.name)
            checkpoint = open_checkpoint(self.name, arguments)
        except (HFValidationError, OSError) as error:
            if is_local:
                raise
            told = "" if isinstance(error, HFValidationError) else f" The Hub client says: {error}"
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the Hub. Check its spelling, and "
                f"for a private one run `hf auth login` or set HF_TOKEN.{told}"
            ) from error
        if self._base and not checkpoint.foreign:
            raise CheckpointError(
                f"{self.name} is no other project's checkpoint. Leave out --base."
            )
        return checkpoint

    def require_compressed(self) -> None:
        if not self.checkpoint.is_compressed:
            raise CheckpointError(
                f"{self.name} is not compressed. `hf-sparse compress` makes one that is."
            )

    def _load(self, **kwargs: Any) -> tuple[Any, set[str]]:
        model, info = load_checkpoint(
            self.checkpoint,
            trust_remote_code=self._trusted,
            output_loading_info=True,
            **self.place,
            **kwargs,
        )
        if missing := sorted(info["missing_keys"]):
            raise CheckpointError(
                f"{self.name} lacks {len(missing)} of the model's tensors, first {missing[0]}. "
                "Copy or download it again."
            )
        return model, set(info["unexpected_keys"])

    def model(self, **kwargs: Any) -> Any:
        """Raises if a weight is missing, where Transformers would make one up."""
        return self._load(**kwargs)[0]

    def original(self, cast: str | None, **kwargs: Any) -> tuple[Any, list[str]]:
        """The model, and the names of the tensors in its files that its class has no use for.

        Without a `cast` it keeps the dtype of its files, which its config does not always name.
        """
        if self.checkpoint.foreign:
            tensors = self.checkpoint.tensors.items()
            specs = {name: lazy.spec for name, lazy in tensors if not lazy.read_quantized}
        else:
            specs = read_specs(self.checkpoint.location.weight_files(pickles=True))
        floats = {name: spec for name, spec in specs.items() if spec.dtype.is_floating_point}
        dtype = getattr(torch, cast) if cast else main_dtype(floats.values())
        model, unused = self._load(dtype=dtype, **kwargs)

        # A class can tell Transformers to drop some tensors without a word.
        held = {*model.state_dict(), *linear_layers(model)}
        for pattern in model._keys_to_ignore_on_load_unexpected or ():
            matching = (name for name in specs if re.search(pattern, name))
            unused |= {name for name in matching if not any(key.endswith(name) for key in held)}
        if not cast:
            _refuse_rounding(model, {n: s for n, s in floats.items() if n not in unused}, dtype)
        return model, sorted(unused)

    def tokenizer(self) -> Any:
        failure = None
        own = self.checkpoint.location
        top = [own.inside("")] if "subfolder" in self.place else []
        for where in (own, *top, *([Location(self._base)] if self._base else [])):
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    where.folder,
                    config=self.checkpoint.config,
                    trust_remote_code=self._trusted,
                    **where.hub,
                )
            except (OSError, TypeError, ValueError) as error:
                failure = error
                continue
            # Without its files, some tokenizer classes load anyway, knowing only special tokens.
            if len(tokenizer) > len(tokenizer.all_special_tokens):
                return tokenizer
        raise ValueError(
            f"{self.name} has no usable tokenizer. Copy the original model's into it."
        ) from failure

    @functools.cached_property
    def companions(self) -> dict[str, Path]:
        own = self.checkpoint.location
        inherited = companions_of(Location(self._base)) if self._base else {}
        return inherited | ({} if own.is_one_file else companions_of(own))

    def copy_companions(self, folder: Path) -> None:
        copy_companions(self.companions, folder)


def describe_unused(model: Any, unused: list[str]) -> str:
    return (
        f"The original has {len(unused)} tensors that {type(model).__name__} does not use, first "
        f"{plain(unused[0])}. They are left out: keep the original if you need them."
    )


def _refuse_rounding(model: Any, floats: dict[str, Spec], dtype: torch.dtype) -> None:
    loaded = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    for name, spec in floats.items():
        if torch.promote_types(spec.dtype, dtype) != dtype:
            same = (
                held for key, held in loaded.items() if key.endswith(name) or name.endswith(key)
            )
            if name.endswith("inv_freq") or next(same, dtype) == spec.dtype:
                continue  # Recomputed from the config, or kept in its own dtype.
            raise CheckpointError(
                f"{name} is {dtype_name(spec.dtype)} in a {dtype_name(dtype)} model, and loading "
                f"would round it. Pass --dtype {dtype_name(dtype)} to accept that."
            )
