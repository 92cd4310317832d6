"""Opens the model that a command names, without changing or inventing any weight."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import HFValidationError, validate_repo_id

from hf_sparse.checkpoint.location import Location
from hf_sparse.checkpoint.tensors import exceeds_memory, main_dtype
from hf_sparse.convert.cast import refuse_overflow, refuse_rounding
from hf_sparse.convert.companions import companions_of, copy_companions, left_behind
from hf_sparse.errors import REMEDY, CheckpointError, warn
from hf_sparse.hosts.transformers.load import load_checkpoint
from hf_sparse.hosts.transformers.pretrained import Checkpoint, open_checkpoint
from hf_sparse.interop.recognition import DFloat11
from hf_sparse.text import plain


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
        self.name, self.is_trusted, self._base = name, trust_remote_code, base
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
        arguments = {"trust_remote_code": self.is_trusted, **self.place}
        if self._base:
            base = Source(self._base, self.is_trusted).checkpoint.config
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
        if checkpoint.location.is_one_file and not checkpoint.foreign:
            raise CheckpointError(f"{self.name} is one file of a model. Give its folder.")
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
            trust_remote_code=self.is_trusted,
            output_loading_info=True,
            **self.place,
            **kwargs,
        )
        if missing := sorted(info["missing_keys"]):
            raise CheckpointError(
                f"{self.name} lacks {len(missing)} of the model's tensors, first {missing[0]}. "
                f"{REMEDY}"
            )
        return model, set(info["unexpected_keys"])

    def model(self, **kwargs: Any) -> Any:
        """Raises if a weight is missing, where Transformers would make one up."""
        return self._load(**kwargs)[0]

    def original(self, cast: str | None, **kwargs: Any) -> Any:
        """The model, with a warning if its files hold tensors that its class has no use for.

        Without a `cast` it keeps the dtype of its files, which its config does not always name.
        """
        checkpoint, outline = self.checkpoint, self.checkpoint.outline
        tensors = {key: lazy for key, lazy in checkpoint.tensors.items() if not lazy.read_quantized}
        dtype = getattr(torch, cast) if cast else main_dtype(tensors.values())
        if cast:
            refuse_overflow({k: t for k, t in tensors.items() if outline.saved_name(k)}, dtype)
        is_huge = any(map(exceeds_memory, {lazy.file for lazy in tensors.values()}))
        model, unused = self._load(dtype=dtype, by_tensor=is_huge, **kwargs)
        # A class may not save what it could compute, but the source's values may be others.
        in_files = set(map(outline.renamed, tensors))
        model._keys_to_ignore_on_save = set(model._keys_to_ignore_on_save or ()) - in_files
        unused.update(checkpoint.unused)  # A class can have some dropped without a word.
        if not cast:
            refuse_rounding(model, tensors, outline, dtype)
        if unused:
            warn(describe_unused(model, sorted(unused)))
        return model

    def tokenizer(self) -> Any:
        failure = None
        own = self.checkpoint.location
        top = [own.inside("")] if "subfolder" in self.place else []
        for where in (own, *top, *([Location(self._base)] if self._base else [])):
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    where.folder,
                    config=self.checkpoint.config,
                    trust_remote_code=self.is_trusted,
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

    def warn_of_left_behind(self) -> None:
        """People delete a local original next."""
        location = self.checkpoint.location
        folder = Path(self.name, self.place.get("subfolder", ""))
        if not folder.is_dir():
            return
        is_units = isinstance(self.checkpoint.foreign, DFloat11)
        read = folder.glob("*.safetensors") if is_units else location.weight_files(pickles=True)
        if names := left_behind(folder, {*self.companions, *(Path(file).name for file in read)}):
            warn(
                f"{self.name} also holds {', '.join(names)}, which hf-sparse neither reads nor "
                "copies. Copy what you need before you delete the original."
            )

    def copy_companions(self, folder: Path) -> None:
        copy_companions(self.companions, folder)


def describe_unused(model: Any, unused: list[str]) -> str:
    return (
        f"The original has {len(unused)} tensors that {type(model).__name__} does not use, first "
        f"{plain(unused[0])}. They are left out: keep the original if you need them."
    )
