"""`hf-sparse inspect --plot`: each layer's bits and sparsity, in the model's order."""

from collections.abc import Sequence

from hf_sparse.bits.views import ceil_div
from hf_sparse.formats import DENSE
from hf_sparse.integration.names import block_of
from hf_sparse.integration.report import LayerReport, Report
from hf_sparse.text import plain

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"--plot needs matplotlib ({error}). Run: pip install matplotlib", name=error.name
    ) from error

_MOST_LABELS = 16
_LONGEST_LABEL = 40


def draw_layers(sizes: Report, name: str) -> Figure:
    figure = Figure(figsize=(10, 6), layout="constrained")
    figure.suptitle(f"{plain(name)}\n{sizes.summary()}", parse_math=False)
    bits, zeros = figure.subplots(2, 1, sharex=True)
    formats = sorted({layer.format for layer in sizes.layers}, key=lambda f: (f == DENSE, f))
    for number, format in enumerate(formats):
        own = {place: layer for place, layer in enumerate(sizes.layers) if layer.format == format}
        style = {"color": "silver" if format == DENSE else f"C{number}", "width": 1}
        bits.bar(
            list(own), [layer.bits_per_weight for layer in own.values()], label=format, **style
        )
        zeros.bar(list(own), [100 * (layer.sparsity or 0) for layer in own.values()], **style)
    bits.set(ylabel="Bits a weight")
    zeros.set(ylabel="Zeros, %", ylim=(0, 100), xlim=(-1, len(sizes.layers)))
    labels = _labels(sizes.layers)
    zeros.set_xticks(list(labels), labels.values(), rotation=40, ha="right", parse_math=False)
    for panel in (bits, zeros):
        panel.grid(axis="y", alpha=0.3)
    if formats:
        figure.legend(loc="outside right center")
    return figure


def _labels(layers: Sequence[LayerReport]) -> dict[int, str]:
    """Where blocks start, if there are too many layers to name."""
    starts: dict[str, int] = {}
    for place, layer in enumerate(layers):
        block = block_of(layer.name) or layer.name
        starts.setdefault(block if len(layers) > _MOST_LABELS else layer.name, place)
    labels: dict[int, str] = {}
    gap = ceil_div(len(layers), _MOST_LABELS)
    for label, place in starts.items():
        if not labels or place >= max(labels) + gap:
            labels[place] = plain(label)[-_LONGEST_LABEL:]
    return labels
