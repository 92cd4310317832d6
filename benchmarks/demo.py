"""The main job: load a real model compressed, generate, save, reload, and compare with dense."""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_sparse
from benchmarks.weights import DEFAULT_MODEL
from hf_sparse import SparseConfig
from hf_sparse.backend import backend_for
from hf_sparse.bench.weights import pruned_for
from hf_sparse.formats import FORMATS

PROMPT = "In one sentence, what is lossless compression?"


def saved_megabytes(model: torch.nn.Module, folder: str) -> float:
    model.save_pretrained(folder)
    return sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--format", default="huffman", choices=FORMATS, help="sparse ones prune")
    parser.add_argument("--new-tokens", type=int, default=32)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options = {"dtype": torch.bfloat16, "device_map": device}
    print(f"{args.model} as {args.format}, on {device} with the {backend_for(device)} kernels")

    config = SparseConfig(args.format, prune=FORMATS[args.format].typical_sparsity)
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, **options)
    sizes = hf_sparse.report(model)
    print(sizes.summary())

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(device), max_new_tokens=args.new_tokens, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"> {PROMPT}\n{answer}")

    dense = AutoModelForCausalLM.from_pretrained(args.model, **options)
    for layer in sizes.compressed_layers:
        weight = dense.get_submodule(layer.name).weight
        weight.data = pruned_for(args.format, weight.data)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as dense_folder:
        saved, dense_saved = saved_megabytes(model, folder), saved_megabytes(dense, dense_folder)
        print(f"On disk: {saved:.1f} MB, {saved / dense_saved:.1%} of {dense_saved:.1f} MB dense")
        reloaded = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
        expected = dense(tokens).logits
        for when, candidate in (("after loading", model), ("after save and reload", reloaded)):
            if not torch.equal(candidate(tokens).logits, expected):
                raise SystemExit(f"Logits {when} DIFFER from dense bf16")
            print(f"Logits {when} are identical to dense bf16")


if __name__ == "__main__":
    main()
