"""Times `hf-sparse onnx prune` against Polygraphy, and measures what pruning costs MiniLM.

python -m benchmarks.onnx_peer [--model FILE | --millions N] [--polygraphy-python PYTHON]
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from tokenizers import Tokenizer

from hf_sparse.onnx import check
from hf_sparse.text import table

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sat on the mat.",
    "A kitten is resting on a rug.",
    "Interest rates rose for the third month in a row.",
    "How do I reset my password?",
    "The train to Lyon leaves at half past nine.",
    "Plants turn sunlight into chemical energy.",
    "She scored twice in the second half.",
    "Bake the bread until the crust is brown.",
]

# Each runs a tool's own command line, and prints how long that took once the imports were done.
_TIMED = """
import sys, time
{imports}
start = time.perf_counter()
status = {call}
print(time.perf_counter() - start)
sys.exit(status)
"""
_OURS = _TIMED.format(
    imports="import hf_sparse.onnx; from hf_sparse.cli.main import main",
    call="main(['onnx', 'prune', *sys.argv[1:], '--force'])",
)
_THEIRS = _TIMED.format(
    imports="import onnx, onnx_graphsurgeon, polygraphy.tools.registry",
    call="polygraphy.tools.main(['surgeon', 'prune', sys.argv[1], '-o', sys.argv[2]])",
)


def best_seconds(python: str, code: str, source: Path, result: Path, runs: int) -> list[float]:
    """Of reading, pruning and writing; and of the whole process."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        done = subprocess.run([python, "-c", code, source, result], capture_output=True, text=True)
        whole = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        times.append((float(done.stdout.split()[-1]), whole))
    return [min(column) for column in zip(*times, strict=True)]


def write_random_model(path: Path, layers: int) -> None:
    generator, shape = np.random.default_rng(0), (1000, 1000)
    weights = [
        numpy_helper.from_array(generator.standard_normal(shape, np.float32), f"w{i}")
        for i in range(layers)
    ]
    nodes = [helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(layers)]
    first, last = (
        helper.make_tensor_value_info(f"h{i}", onnx.TensorProto.FLOAT, shape) for i in (0, layers)
    )
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights)), path)


def embeddings(model: Path) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    session = onnxruntime.InferenceSession(str(model))
    means = []
    for sentence in SENTENCES:
        ids = np.array([tokenizer.encode(sentence).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        means.append(session.run(None, inputs)[0][0].mean(0))
    return np.array(means) / np.linalg.norm(means, axis=1, keepdims=True)


def count_differences(first: Path, second: Path) -> int:
    ours, theirs = (
        {weight.name: numpy_helper.to_array(weight) for weight in onnx.load(path).graph.initializer}
        for path in (first, second)
    )
    return sum(int(np.count_nonzero(ours[name] != theirs[name])) for name in ours)


def compare(source: Path, ours: Path, python: str, runs: int) -> None:
    count = sum(math.prod(weight.shape) for weight in check(source).with_status("not 2:4"))
    print(f"{count:,} weights to prune, best of {runs}")
    own = best_seconds(sys.executable, _OURS, source, ours, runs)
    if not check(ours).ok:
        sys.exit("The result is not 2:4.")
    rows = [["", "Work", "Whole command"], ["hf-sparse", *(f"{t:.2f} s" for t in own)]]
    probe = [python, "-c", "import polygraphy, onnx_graphsurgeon"]
    if subprocess.run(probe, capture_output=True).returncode:
        print(f"{python} lacks polygraphy or onnx_graphsurgeon. See --polygraphy-python.")
    else:
        theirs = ours.with_name("theirs.onnx")
        peer = best_seconds(python, _THEIRS, source, theirs, runs)
        rows.append(["Polygraphy", *(f"{t:.2f} s" for t in peer)])
        rows.append(["Ratio", *(f"{a / b:.1f}x" for a, b in zip(peer, own, strict=True))])
        print(f"The two results differ in {count_differences(ours, theirs)} values")
    print(table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", type=Path, help=f"default: {MINILM}")
    choice.add_argument("--millions", type=int, help="use this many million random weights")
    parser.add_argument("--polygraphy-python", default=sys.executable)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, ours = args.model, Path(folder, "ours.onnx")
        if args.millions:
            write_random_model(source := Path(folder, "random.onnx"), args.millions)
        if is_minilm := source is None:
            source = Path(hf_hub_download(MINILM, "onnx/model.onnx"))
        compare(source, ours, args.polygraphy_python, args.runs)
        if is_minilm:
            cosines = (embeddings(source) * embeddings(ours)).sum(1)
            print(
                f"Cosine of dense and pruned embeddings, {len(cosines)} sentences: "
                f"mean {cosines.mean():.2f}, from {cosines.min():.2f} to {cosines.max():.2f}"
            )


if __name__ == "__main__":
    main()
