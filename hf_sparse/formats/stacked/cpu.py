"""The stacked formats in numba: the values of a few rows are decoded into the cache, and spread."""

import functools
from typing import Any

import numpy as np

from hf_sparse.backend import load_kernels
from hf_sparse.formats.base import Format
from hf_sparse.formats.stacked.layout import WIDTH
from hf_sparse.kernels.on_cpu.decoders import ROWS, RowDecoder, Source
from hf_sparse.kernels.on_cpu.threads import inner_kernel, variant

# Each stacked format's copy of `_decode_rows` has its own values under these names.
_PLACES = 0
_count_weights: Any = None
_decode_flat: Any = None
_values_before: Any = None
_spread_rows: Any = None


def _decode_rows(
    source: Source, first: int, count: int, out: np.ndarray, scratch: np.ndarray
) -> None:
    start, end = _values_before(source, _PLACES, first), _count_weights(source)
    if first + count < source[0][ROWS]:
        end = _values_before(source, _PLACES, first + count)
    # Whole vectors decode fastest, and WIDTH is a multiple of any.
    skipped, end = start & -64, end + -end % 64
    if skipped < end:
        _decode_flat(source, skipped, WIDTH, scratch[: end - skipped])
    _spread_rows(source, _PLACES, first, count, scratch[start - skipped :], out)


@functools.cache
def decoder_for(sparse: Format, coder: Format) -> RowDecoder:
    places, values = load_kernels(sparse.package, "cpu"), load_kernels(coder.package, "cpu")
    names = {
        "_PLACES": len(values.DECODER.sections),
        "_count_weights": values.count_weights,
        "_decode_flat": values.decode_flat,
        "_values_before": places.values_before,
        "_spread_rows": places.spread_rows,
    }
    function = inner_kernel(variant(_decode_rows, places.PLACES[0], **names))
    sections = *values.DECODER.sections, *places.PLACES
    streams = *values.DECODER.streams, places.PLACES[0]
    return RowDecoder(function, sections, streams, has_scratch=True)
