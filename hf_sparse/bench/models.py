"""Times generation, and measures its memory, for a model dense and in each format."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_sparse.bench.layers import Row
from hf_sparse.bench.timing import wait_for
from hf_sparse.bench.weights import matmuls_of
from hf_sparse.formats import DENSE, FORMATS
from hf_sparse.integration.config import SparseConfig
from hf_sparse.integration.loading import load
from hf_sparse.nn.functional import EXACT

_PROMPT_TOKENS = 8


def random_model(layers: int) -> Any:
    """A Llama with SmolLM2-360M's layers, which needs no download."""
    sizes: dict[str, Any] = {"hidden_size": 960, "intermediate_size": 2560, "vocab_size": 1024}
    sizes |= {"num_attention_heads": 15, "num_key_value_heads": 5, "num_hidden_layers": layers}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def generating(
    source: str, formats: Sequence[str], device: torch.device, tokens: int, runs: int, **kwargs: Any
) -> Iterator[Row]:
    """Loads one variant at a time. Sparse formats prune it, which does not matter to the speed."""
    kwargs |= {"dtype": torch.bfloat16, "device_map": device}
    dense = _measure(load(source, **kwargs), tokens, runs)
    yield {"format": DENSE, "matmul": EXACT, **dense, "speed": 1.0}
    for format in formats:
        for matmul in matmuls_of(format):
            config = SparseConfig(format, prune=FORMATS[format].typical_sparsity, matmul=matmul)
            result = _measure(load(source, quantization_config=config, **kwargs), tokens, runs)
            speed = result["tokens_per_second"] / dense["tokens_per_second"]
            yield {"format": format, "matmul": matmul, **result, "speed": speed}


def _measure(model: Any, tokens: int, runs: int) -> Row:
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text. Give a language model.")
    prompt = torch.arange(3, 3 + _PROMPT_TOKENS, device=model.device)[None]

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
        )
        wait_for(model.device)
        return time.perf_counter() - start

    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    peak = held + _peak_bytes(lambda: seconds_for(tokens), model.device)  # This also warms up.
    best = min(seconds_for(tokens) for _ in range(runs))
    return {"tokens_per_second": tokens / best, "peak_bytes": peak}


def _peak_bytes(run: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that `run` holds at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with _LiveTensors() as live:
        run()
    return live.peak


class _LiveTensors(TorchDispatchMode):
    """torch keeps no such count for the CPU, and the process's own size includes mapped files."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}
