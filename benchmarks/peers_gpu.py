"""GPU speeds beside DFloat11's decoder (needs cupy) and torch's 2:4 matmul, where they run."""

import argparse
import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import torch

import hf_sparse
from benchmarks import dfloat11_peer
from hf_sparse.bench.layers import LayerBench
from hf_sparse.bench.timing import median_seconds
from hf_sparse.bench.weights import normal_weight


def dfloat11_decoders(weights: list[torch.Tensor]) -> list[Callable[[], None]]:
    import cupy

    kernel = cupy.RawModule(path=str(dfloat11_peer.package_file("decode.ptx"))).get_function(
        "decode"
    )

    def decode(plan: dfloat11_peer.Launch) -> None:
        values = [a.data_ptr() if torch.is_tensor(a) else np.int32(a) for a in plan.arguments]
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            kernel((plan.blocks,), (plan.threads,), values, shared_mem=plan.shared_bytes)

    encoded, out = dfloat11_peer.encode(weights[0].cpu()), torch.empty_like(weights[0])
    calls = [functools.partial(decode, dfloat11_peer.plan_decode(encoded, out)) for _ in weights]
    calls[0]()
    if not torch.equal(out, weights[0]):
        raise SystemExit("DFloat11 decoded wrongly")
    return calls


def show(title: str, rivals: dict[str, list[Callable]]) -> None:
    times = median_seconds(rivals, torch.device("cuda"), seconds=0.3)
    print(title + ": " + ", ".join(f"{name} {time * 1e6:.1f} us" for name, time in times.items()))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("OUT", "IN"))
    shape = tuple(parser.parse_args().shape)
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU. benchmarks.kernel_counts and peers_cpu do not.")
    print(torch.cuda.get_device_name())
    layer = LayerBench(shape, ["huffman", "fixed12", "2:4"], torch.device("cuda"), 256 * 10**6, 0.3)

    decoders = {name: [c.decompress for c in layer.packed[name]] for name in ("huffman", "fixed12")}
    if dfloat11_peer.is_installed() and importlib.util.find_spec("cupy"):
        decoders["DFloat11"] = dfloat11_decoders(layer.dense)
    else:
        print("DFloat11 is left out: install cupy, and pip install --no-deps dfloat11 dahuffman")
    show("Decode", decoders)

    linear, ours = torch.nn.functional.linear, layer.packed["2:4"]
    products = {"dense": (linear, layer.dense)}
    products["2:4 fused"] = functools.partial(hf_sparse.linear, matmul="fused"), ours
    try:
        theirs = [torch.sparse.to_sparse_semi_structured(copy.decompress()) for copy in ours]
        linear(layer.dense[0][:8], theirs[0])
        products["torch 2:4"] = linear, theirs
    except (NotImplementedError, RuntimeError) as error:
        print(f"torch's 2:4 is left out: {error}")
    for batch in (1, 8, 64, 512):
        x = normal_weight(batch, shape[1]).cuda()
        rivals = {n: [functools.partial(f, x, w) for w in ws] for n, (f, ws) in products.items()}
        show(f"Matmul at batch {batch}", rivals)


if __name__ == "__main__":
    main()
