"""Sizes of published models in their own dtypes, with `embeddings=True`, and what that costs BERT.

Each model is compressed, saved and loaded again, and must then give the dense model's bits.
"""

import argparse
import copy
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import hf_sparse
from benchmarks.weights import DEFAULT_MODEL
from hf_sparse.bench.timing import median_seconds
from hf_sparse.bits.views import dtype_name, have_same_bits
from hf_sparse.nn.slots import compressed_slots

BERT = "dslim/bert-base-NER"
MODELS = (
    "openai-community/gpt2",
    BERT,
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
    "EleutherAI/pythia-160m",
)
_INPUT_SHAPES = {
    "pixel_values": (1, 3, 224, 224),
    "input_values": (1, 16000),
    "input_features": (1, 80, 3000),
}


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def load(folder: Path, **options):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture).from_pretrained(folder, **options)


def logits(model) -> torch.Tensor:
    torch.manual_seed(0)
    name, tokens = model.main_input_name, torch.randint(1000, (1, 32))
    inputs = {name: torch.randn(_INPUT_SHAPES[name]) if name in _INPUT_SHAPES else tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model(**inputs).logits


def bytes_on_disk(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def size_row(label: str, folder: Path, scratch: Path) -> str:
    dense = copy.deepcopy(load(folder))  # A mapped file's addresses would change the rounding.
    load(folder, quantization_config=hf_sparse.SparseConfig(embeddings=True)).save_pretrained(
        scratch
    )
    model = load(scratch)
    if not have_same_bits(logits(model), logits(dense)):
        raise SystemExit(f"{label} gives other logits")
    nbytes = dense.get_memory_footprint()
    shares = model.get_memory_footprint() / nbytes, bytes_on_disk(scratch) / bytes_on_disk(folder)
    cells = label, dtype_name(dense.dtype), f"{nbytes / 1e6:.0f}", *(f"{s:.1%}" for s in shares)
    return f"| {' | '.join(cells)} |"


def save_as_fp8(source: Path, folder: Path) -> None:
    """Writes the Linear layers as compressed-tensors does: e4m3, with a scale for each row."""
    tensors = load_file(source / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors[key].float()
        tensors[f"{key}_scale"] = scale = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
        tensors[key] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def sizes(scratch: Path) -> Iterator[str]:
    yield "| Model | Dtype | Dense, MB | In memory | On disk |\n|---|---|--:|--:|--:|"
    for name in MODELS:
        yield size_row(name, download(name), scratch / "saved")
    smol = download(DEFAULT_MODEL)
    load(smol, dtype=torch.float32).save_pretrained(scratch / "wide")
    yield size_row("SmolLM2-135M saved as fp32", scratch / "wide", scratch / "saved")
    save_as_fp8(smol, scratch)
    layers = [slot.stored for slot in compressed_slots(hf_sparse.load(scratch)).values()]
    bits = 8 * sum(own.nbytes for own in layers) / sum(own.shape.numel() for own in layers)
    yield f"\nIts {len(layers)} Linear layers as fp8 take {bits:.3f} bits a weight, with scales."


def bert_speed(shape: tuple[int, int], seconds: float) -> str:
    folder, tokens = download(BERT), torch.randint(1000, shape)
    models = load(folder), load(folder, quantization_config=hf_sparse.SparseConfig(embeddings=True))
    calls = {number: [functools.partial(model, tokens)] for number, model in enumerate(models)}
    dense, compressed = median_seconds(calls, tokens.device, seconds).values()
    return f"BERT on {shape} tokens: {dense / compressed:.2f}x of dense, which takes {dense:.3f} s."


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("sizes", "speed"))
    parser.add_argument("--seconds", type=float, default=20, help="spent on timing each model")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.only != "speed":
        with tempfile.TemporaryDirectory() as scratch:
            for line in sizes(Path(scratch)):
                print(line, flush=True)
    if args.only != "sizes":
        for shape in ((8, 128), (1, 1)):
            print(bert_speed(shape, args.seconds))


if __name__ == "__main__":
    main()
