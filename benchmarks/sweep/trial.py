"""Takes one model type through loading, saving and the commands, beside its dense self."""

import contextlib
import io
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import huggingface_hub
import torch
from transformers import PreTrainedModel

from benchmarks.sweep import comparison
from benchmarks.sweep.calls import run
from benchmarks.sweep.dense import Dense, NotBuilt, describe, save_dense
from benchmarks.sweep.outcome import Outcome, Verdict
from benchmarks.sweep.shares import dense_shares
from hf_sparse import SparseConfig, report
from hf_sparse.cli.main import main


class CommandFailed(Exception):
    """It holds the last line that the command printed."""


class _Reference(NamedTuple):
    state: comparison.State
    outputs: comparison.Tensors


def _reference(dense: Dense, folder: Path) -> _Reference:
    model = dense.load(folder)
    return _Reference(
        comparison.state_of(model, comparison.tensor_names(model)), run(model, dense.calls)
    )


def try_type(model_type: str) -> Outcome:
    # A few default configs would fetch a backbone's config from the Hub.
    offline = mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with tempfile.TemporaryDirectory() as folder, offline, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            trial = Trial(save_dense(model_type, Path(folder, "dense")))
        except Exception as error:  # Nothing is compressed yet.
            why = str(error) if isinstance(error, NotBuilt) else describe(error)
            return Outcome(model_type, Verdict.NOT_BUILT, (why,))
        for embeddings in (False, True):
            trial.try_library(embeddings, Path(folder, f"saved-{embeddings}"))
            trial.try_commands(embeddings, Path(folder, f"commands-{embeddings}"))
        return trial.outcome(model_type)


class Trial:
    """Collects differences and errors. An error ends only the steps that need its result."""

    def __init__(self, dense: Dense) -> None:
        self._dense = dense
        self._differences: list[str] = []
        self._errors: list[str] = []
        self._step = self._setting = ""
        self._has_compressed = False
        self._dense_shares: dict[str, float] = {}
        self._loaded = self._reloaded = _reference(dense, dense.folder)
        if self._loaded.state.facts["model.dtype"] != torch.bfloat16:
            # A dense model that starts with a float32 parameter comes back all in float32.
            again = dense.folder.with_name("dense-again")
            dense.load(dense.folder).save_pretrained(again)
            self._reloaded = _reference(dense, again)

    def try_library(self, embeddings: bool, folder: Path) -> None:
        with self._steps(embeddings):
            self._step, config = "load", SparseConfig(embeddings=embeddings)
            model = self._dense.load(self._dense.folder, quantization_config=config)
            if embeddings:
                self._has_compressed = bool(report(model).compressed_layers)
                self._dense_shares = dense_shares(self._dense)
            self._compare_state(model, self._loaded)
            # The save comes before the run, since some models change their weights as they run.
            self._step = "save"
            model.save_pretrained(folder)
            self._step = "run"
            self._compare_outputs(model, self._loaded)
            self._step = "reload"
            self._compare(self._dense.load(folder), self._reloaded)

    def try_commands(self, embeddings: bool, folder: Path) -> None:
        small, back = folder / "small", folder / "back"
        folder.mkdir()
        with self._steps(embeddings):
            flag = "--embeddings" if embeddings else "--no-embeddings"
            self._command("compress", self._dense.folder, small, flag)
            self._command("verify", small)
            self._command("decompress", small, back)
            self._note(comparison.file_differences(self._dense.folder, back))
            self._step = "load after compress"
            self._compare(self._dense.load(small), self._loaded)

    def outcome(self, model_type: str) -> Outcome:
        details = (*self._differences, *self._errors)
        if details:
            verdict = Verdict.WRONG if self._differences else Verdict.REFUSED
        elif not self._has_compressed:
            verdict = Verdict.NOTHING_COMPRESSED
        elif self._dense.calls:
            verdict = Verdict.IDENTICAL
        else:
            verdict, details = Verdict.SAME_TENSORS, (self._dense.why_not_run,)
        name, calls = self._dense.model_class.__name__, tuple(self._dense.calls)
        return Outcome(model_type, verdict, details, name, calls, self._dense_shares)

    @contextlib.contextmanager
    def _steps(self, embeddings: bool) -> Iterator[None]:
        self._setting = " with embeddings" if embeddings else ""
        try:
            yield
        except Exception as error:
            self._errors.append(f"{self._step}{self._setting}: {describe(error)}")

    def _command(self, name: str, *arguments: str | Path) -> None:
        self._step, printed = name, io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = main([name, *map(str, arguments)])
        if status:
            raise CommandFailed(printed.getvalue().splitlines()[-1])

    def _compare(self, model: PreTrainedModel, wanted: _Reference) -> None:
        self._compare_state(model, wanted)
        self._compare_outputs(model, wanted)

    def _compare_state(self, model: PreTrainedModel, wanted: _Reference) -> None:
        found = comparison.state_of(model, wanted.state.tensors)
        self._note(comparison.state_differences(wanted.state, found))

    def _compare_outputs(self, model: PreTrainedModel, wanted: _Reference) -> None:
        self._note(comparison.tensor_differences(wanted.outputs, run(model, self._dense.calls)))

    def _note(self, differences: Iterator[str]) -> None:
        if found := list(differences):
            more = f", and {len(found) - 1} more" if found[1:] else ""
            self._differences.append(f"{self._step}{self._setting}: {found[0]}{more}")
