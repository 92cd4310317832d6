"""Times rivals against each other on one device."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")
Call = Callable[[], Any]


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_seconds(
    rivals: Mapping[Key, Sequence[Call]], device: torch.device, seconds: float
) -> dict[Key, float]:
    """The time of one call, for each rival. A rival's calls do the same work on different memory.

    Rivals take turns, so that a busy or throttled machine slows them alike, for at least three
    rounds and about `seconds` each. On a GPU they are replayed from CUDA graphs, which leaves
    Python's time out.
    """
    passes = {key: _prepare(calls, device) for key, calls in rivals.items()}
    times: dict[Key, list[float]] = {key: [] for key in rivals}
    deadline, rounds = time.perf_counter() + seconds * len(rivals), 0
    while rounds < 3 or time.perf_counter() < deadline:
        for key, one_pass in passes.items():
            wait_for(device)
            start = time.perf_counter()
            one_pass()
            wait_for(device)
            times[key].append((time.perf_counter() - start) / len(rivals[key]))
        rounds += 1
    return {key: statistics.median(samples) for key, samples in times.items()}


def _prepare(calls: Sequence[Call], device: torch.device) -> Call:
    def one_pass() -> None:
        for call in calls:
            call()

    calls[0]()  # Compiles the kernels.
    if device.type != "cuda":
        return one_pass
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        one_pass()
    return graph.replay
