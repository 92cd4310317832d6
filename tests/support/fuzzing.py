"""Seeded mutations of small checkpoints, which the readers must refuse or survive.

NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.support.fuzzing 10000
"""

import contextlib
import copy
import faulthandler
import io
import json
import random
import resource
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers as tf

import hf_sparse
from hf_sparse import CheckpointError
from hf_sparse.bits.views import as_bits
from hf_sparse.checkpoint.checksums import checksum_of, keys_by_weight, pack_json
from hf_sparse.checkpoint.manifest import manifest_from_json
from hf_sparse.checkpoint.names import TABLE
from hf_sparse.cli.main import main as command
from hf_sparse.formats import Stored
from hf_sparse.hosts.transformers.pretrained import open_checkpoint
from hf_sparse.nn.fused import why_not_fused
from tests.support.foreign import read_folder, write_folder
from tests.support.models import PRUNING, RELEASED, load_compressed
from tests.support.tensors import assert_same_bits, sections_of

VERSION_1 = ("huffman", "fixed12", "bitmask", "2-4", "bitmask-huffman", "2-4-huffman", "8-bit")
SETTINGS = ("quantization_config", "dfloat11_config")
ODD_VALUES = [None, 0, -1, 1, 2, 3, 2**31, 2**63, 0.5, "", "x", "int8", "float16", "plain", "2:4"]
ODD_VALUES += ["huffman", "re:(a*)*b", "(", [], [0], [1, 1], [2**40, 2**40], {}, True]


def write_originals(root):
    """Wider than a segment, ragged, and with escapes."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 300, "num_hidden_layers": 1}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, num_attention_heads=2)).bfloat16()
    model.model.layers[0].mlp.down_proj.weight.data.view(-1)[::1500] = 2.0 ** torch.arange(7)
    model.save_pretrained(root / "dense")
    for format, sparsity in PRUNING.items():
        load_compressed(root / "dense", format=format, prune=sparsity).save_pretrained(
            root / format
        )
    exports = {"ct": ("bitmask", "compressed-tensors"), "ct24": ("2:4", "compressed-tensors")}
    for name, (source, project) in (exports | {"df11": ("dense", "dfloat11")}).items():
        assert command(["export", str(root / source), str(root / name), "--to", project]) == 0
    names = [*PRUNING, *exports, "df11"]
    with contextlib.suppress(ImportError):
        write_8_bit(root)
        names += ["ct8", "native8"]
    return [root / name for name in names] + [RELEASED / name for name in VERSION_1]


def write_8_bit(root):
    tensors, config = read_folder(root / "ct24")
    for key in [key for key in tensors if key.endswith(".compressed")]:
        tensors[key] = (tensors[key] * 100).clamp(-9, 9).to(torch.float8_e4m3fn)
        tensors[key.replace("compressed", "weight_scale")] = torch.rand(
            len(tensors[key]), 1
        ).bfloat16()
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {"group_0": {"targets": ["re:.*proj"], "weights": weights}}
    config["quantization_config"] |= {"config_groups": groups, "format": "float-quantized"}
    hf_sparse.load(write_folder(root / "ct8", tensors, config)).save_pretrained(root / "native8")


def reseal(tensors, config):
    """Gives damaged tensors the right checksums, as a faulty or hostile writer would."""
    manifest = manifest_from_json(config["quantization_config"]["manifest"])
    rows = {
        name: (checksum_of(name, manifest.get(name), {key: tensors[key] for key in keys}), None)
        for name, keys in keys_by_weight(tensors, manifest).items()
    }
    tensors[TABLE] = pack_json(rows)


def mutate_values(chooser, bits):
    limits = torch.iinfo(bits.dtype)
    at = chooser.choice([0, len(bits) - 1, chooser.randrange(len(bits))])
    nearby = int(bits[at]) + chooser.choice([-64, -1, 1, 64])
    flipped = int(bits[at]) ^ 1 << chooser.randrange(limits.bits - 1)
    value = chooser.choice([limits.min, limits.max, -1, 0, nearby, flipped, flipped])
    count = chooser.choice([1, 1, 1, 9, len(bits)])
    bits[at : at + count] = min(max(value, limits.min), limits.max)


def current_weights(tensors, config):
    """The entry of each weight in today's layout, and the key of each of its payloads."""
    saved = config.get("quantization_config", {}).get("manifest")
    for name, entry in manifest_from_json(saved).items() if saved else ():
        if isinstance(entry, Stored) and entry.is_current and f"{name}_data" in tensors:
            yield entry, {part: f"{name}_{part}" for part in entry.parts}


def mutate_section(chooser, tensors, entry, keys):
    """An index is so small a part of its payload that a change at random would seldom hit it."""
    tensors |= {key: tensors[key].clone() for key in keys.values()}
    sections = sections_of(entry.holding({part: tensors[key] for part, key in keys.items()}))
    used = sorted(name for name, section in sections.items() if section.numel())
    mutate_values(chooser, sections[chooser.choice(used)].view(-1))


def mutate_tensors(chooser, tensors):
    key, other = (chooser.choice(sorted(tensors)) for _ in range(2))
    tensor = tensors[key] = tensors[key].clone()
    bits, kind = as_bits(tensor).view(-1), chooser.randrange(12)
    if kind < 7 and len(bits):
        mutate_values(chooser, bits)
    elif kind == 7 and tensor.dim():
        tensors[key] = chooser.choice([tensor[:-1], tensor[:0], torch.cat([tensor, tensor[:1]])])
    elif kind == 8:
        tensors[key] = chooser.choice([tensor.flatten(), tensor[None], bits.view(torch.uint8)])
    elif kind == 9:
        tensors[key], tensors[other] = tensors[other], tensor
    elif kind == 10:
        tensors[f"{key}_{chooser.choice(['codes', 'raw', 'scale', 'scales'])}"] = tensor.clone()
    else:
        del tensors[key]


def mutate_settings(chooser, config):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    node, key = chooser.choice(list(places(config[next(key for key in SETTINGS if key in config)])))
    if chooser.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(chooser.choice(ODD_VALUES))


def mutate_bytes(chooser, path):
    data = bytearray(path.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    at = chooser.randrange(chooser.choice([header_end, len(data)]))
    if chooser.random() < 0.2:
        del data[at:]
    else:
        data[at] ^= 1 << chooser.randrange(8)
    path.write_bytes(data)


class Fuzzer:
    def __init__(self, root):
        self.root, self.outcomes = root, Counter()
        self.originals = []
        for folder in write_originals(root):
            checkpoint = open_checkpoint(str(folder), {})
            weights = {key: lazy.read().clone() for key, lazy in checkpoint.tensors.items()}
            self.originals.append((checkpoint, *read_folder(folder), weights))

    def write_mutant(self, seed):
        """Its folder and original, and whether checksums must notice any change."""
        chooser = random.Random(seed)
        original = checkpoint, tensors, config, _ = chooser.choice(self.originals)
        tensors, config, kind = dict(tensors), copy.deepcopy(config), chooser.random()
        if kind < 0.3 and (weights := list(current_weights(tensors, config))):
            mutate_section(chooser, tensors, *chooser.choice(weights))
        elif kind < 0.65:
            mutate_tensors(chooser, tensors)
        elif kind < 0.8:
            mutate_settings(chooser, config)
        is_guarded = not checkpoint.foreign
        if is_guarded and kind < 0.8 and chooser.random() < 0.7:
            with contextlib.suppress(CheckpointError, KeyError):
                reseal(tensors, config)
                is_guarded = False
        shutil.rmtree(self.root / "mutant", ignore_errors=True)
        folder = write_folder(self.root / "mutant", tensors, config)
        if kind >= 0.8:
            mutate_bytes(chooser, folder / "model.safetensors")
        return folder, original, is_guarded

    def attempt(self, seed, whole_model=False):
        """Returns the mutant's folder if it was accepted."""
        folder, (sound, _, _, weights), is_guarded = self.write_mutant(seed)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                checkpoint = open_checkpoint(str(folder), {})
                vars(checkpoint)["outline"] = sound.outline  # The same, and slow to make.
                checkpoint.outline.check_complete(checkpoint.tensors, str(folder))
                found = {key: lazy.read() for key, lazy in checkpoint.tensors.items()}
                if whole_model:
                    run_kernels(hf_sparse.load(folder))
        except CheckpointError:
            self.outcomes["refused"] += 1
            return None
        except Exception as error:
            raise AssertionError(f"Seed {seed} crashed on {sound.location.name}") from error
        if is_guarded:
            assert found.keys() == weights.keys(), seed
            for key, weight in weights.items():
                assert_same_bits(found[key], weight)
        self.outcomes[
            "accepted, unchanged" if is_guarded else "accepted, with no checksum to fail"
        ] += 1
        return folder


def run_kernels(model):
    for layer in model.modules():
        if stored := getattr(layer, "compressed", None):
            stored = stored.unscaled()
            assert stored.decompress().shape == stored.shape
            stored.select(torch.tensor([stored.shape[0] - 1, 0], device=stored.device))
            if why_not_fused(stored, stored.dtype) is None:
                x = torch.ones(stored.shape[1], dtype=stored.dtype, device=stored.device)
                hf_sparse.linear(x, stored, matmul="fused")


def main(count):
    torch.set_num_threads(1)  # numba's threads would swallow a failed bounds check.
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    tf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        with contextlib.redirect_stdout(io.StringIO()):
            fuzzer = Fuzzer(Path(root))
        failures = 0
        for seed in range(count):
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                fuzzer.attempt(seed, whole_model=seed % 5 == 0)
            except AssertionError as error:
                failures += 1
                print(seed, error, repr(error.__cause__)[:200], flush=True)
        faulthandler.cancel_dump_traceback_later()
    print(json.dumps({**fuzzer.outcomes, "failures": failures}))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
