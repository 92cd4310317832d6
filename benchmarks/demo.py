"""The main job: load a real model compressed, generate, save, reload, and compare with dense."""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_sparse
from benchmarks.weights import DEFAULT_MODEL
from hf_sparse import SparseConfig
from hf_sparse.backend import backend_for
from hf_sparse.bench.timing import median_seconds, wait_for
from hf_sparse.bench.weights import pruned_for
from hf_sparse.bits.views import as_bits
from hf_sparse.formats import AUTO, FORMATS

PROMPT = "In one sentence, what is lossless compression?"


def saved_megabytes(model: Any, folder: str) -> float:
    model.save_pretrained(folder)
    return sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6


def generate(model: Any, prompt: Any, count: int) -> Any:
    """Greedily, and keeping each step's logits."""
    keeping = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**prompt, max_new_tokens=count, do_sample=False, **keeping)


def all_logits(model: Any, prompt: Any, count: int) -> list[torch.Tensor]:
    """At every position of the prompt, and then at each generated token."""
    return [model(**prompt).logits, *generate(model, prompt, count).logits]


def seconds_for_two_tokens(model: Any, prompt: Any) -> float:
    start = time.perf_counter()
    generate(model, prompt, 2)
    wait_for(model.device)
    return time.perf_counter() - start


def print_speeds(models: dict[str, Any], ids: torch.Tensor, count: int, seconds: float) -> None:
    """From a prompt of one token, so that a faster pass over the prompt flatters neither."""
    prompt = {"input_ids": ids[:, -1:], "attention_mask": torch.ones_like(ids[:, -1:])}
    steps = {**prompt, "min_new_tokens": count}
    rivals = {name: [functools.partial(generate, m, steps, count)] for name, m in models.items()}
    # Generation waits for each token, so the host's clock is right for a GPU too.
    dense, ours = median_seconds(rivals, torch.device("cpu"), seconds).values()
    print(
        f"Speed: {count / ours:.1f} tokens a second, {dense / ours:.2f}x the dense model's "
        f"{count / dense:.1f}, on {torch.get_num_threads()} threads"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--format", default=AUTO, choices=[AUTO, *FORMATS], help="some prune")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=0, help="the least to time each model for")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options = {"dtype": torch.bfloat16, "device_map": device}
    sparsity = FORMATS[args.format].typical_sparsity if args.format in FORMATS else None
    print(f"{args.model} as {args.format}, on {device} with the {backend_for(device)} kernels")

    config = SparseConfig(args.format, prune=sparsity)
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, **options)
    dense = AutoModelForCausalLM.from_pretrained(args.model, **options)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt, length = prompt.to(device), prompt["input_ids"].shape[1]

    seconds_for_two_tokens(dense, prompt)  # Transformers' own first call is slow too.
    wait = seconds_for_two_tokens(model, prompt) - seconds_for_two_tokens(model, prompt)
    sizes = hf_sparse.report(model)
    routes = sorted({str(layer.route) for layer in sizes.compressed_layers})
    print(f"{sizes.summary()} Route: {', '.join(routes)}.")
    print(f"The first call took {wait:.2f} s longer, to compile or load kernels and check them.")
    tokens = generate(model, prompt, args.new_tokens).sequences[0, length:]
    print(f"> {PROMPT}\n{tokenizer.decode(tokens, skip_special_tokens=True)}")

    for layer in sizes.compressed_layers if sparsity else ():
        weight = dense.get_submodule(layer.name).weight
        weight.data = pruned_for(args.format, weight.data)
    expected = all_logits(dense, prompt, args.new_tokens)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as dense_folder:
        saved, dense_saved = saved_megabytes(model, folder), saved_megabytes(dense, dense_folder)
        print(f"On disk: {saved:.1f} MB, {saved / dense_saved:.1%} of {dense_saved:.1f} MB dense")
        reloaded = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
        for when, candidate in (("after loading", model), ("after save and reload", reloaded)):
            found = all_logits(candidate, prompt, args.new_tokens)
            pairs = zip(map(as_bits, found), map(as_bits, expected), strict=False)
            if len(found) != len(expected) or not all(torch.equal(*pair) for pair in pairs):
                raise SystemExit(f"Logits {when} DIFFER from dense bf16")
            print(
                f"Logits {when} are identical to dense bf16, at the prompt's {length} tokens "
                f"and at each of {len(found) - 1} generated ones"
            )
    models = {"dense": dense, "compressed": model}
    print_speeds(models, prompt["input_ids"], args.new_tokens, args.seconds)


if __name__ == "__main__":
    main()
