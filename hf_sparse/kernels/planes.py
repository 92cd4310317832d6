"""How `huffman` holds the other float types, as more or fewer raw bits beside the same symbols.

The symbol is always the exponent. The number of raw bits tells which type is stored:

    24  float32   The top 16 bits are a bf16, as in kernels/exponents.py. `low` has the others.
    11  float16    s e4 e3 e2 e1 e0 m9 m8 | m7 ... m0       `signs`, the symbol, `pairs` | `raw`
     4  float8     s b6 b5 b4 b3 b2 b1 b0                   The symbol is b6 to b3, in place.

The payload `raw` is int32 [rows, ceil(groups * raw bits / 2)], where a group is 16 weights. It
holds these planes one after another, each with rows that zeros pad to whole groups:

    raw     int32 [rows, 4 * groups]    a byte for each weight
            int32 [rows, 2 * groups]    or in float8 the nibble s b2 b1 b0, first weight lowest
    low     int16 [rows, 16 * groups]
    pairs   int32 [rows, groups]        m9 and m8 of a group's weight 4k + b are at bit 8b + 2k
    signs   int16 [rows, groups]        its sign is at bit k + 8 * (b % 2) + 4 * (b // 2)

In those orders, one shift and one mask put the bits of four weights into their bytes. A float16
that escapes has zeros in every plane. A float32 keeps its `low` bits, and no float8 escapes.
"""

import torch
from torch.nn.functional import pad

from hf_sparse.bits.views import Spec, as_bits, ceil_div, row_chunks
from hf_sparse.kernels.exponents import FLOAT8_BITS, FLOAT16_BITS, FLOAT32_BITS, GROUP, raw_spec
from hf_sparse.kernels.plans import Section, Sections, lay_end_to_end

FIELD_PLACES = {  # For each weight of a group, the bit at which its field starts.
    "pairs": [8 * (weight % 4) + 2 * (weight // 4) for weight in range(GROUP)],
    "signs": [weight // 4 + 8 * (weight % 2) + 4 * (weight % 4 // 2) for weight in range(GROUP)],
}
_FLOAT16_CODED = 0x7CFF  # The symbol and the raw byte.


def raw_widths_of(stored: torch.dtype, of_bfloat16: tuple[int, ...] = (8,)) -> tuple[int, ...]:
    """Returns the numbers of raw bits that a matrix which is stored in this dtype may have."""
    if stored == torch.bfloat16:
        return of_bfloat16
    return ({4: FLOAT32_BITS, 2: FLOAT16_BITS, 1: FLOAT8_BITS}[stored.itemsize],)


def plane_sections(rows: int, cols: int, raw_bits: int) -> dict[str, Section]:
    """Returns where each plane lies in the second payload. An unused one has no rows."""
    groups = ceil_div(cols, GROUP)
    of_float32, of_float16 = (rows * (raw_bits == bits) for bits in (FLOAT32_BITS, FLOAT16_BITS))
    specs = {
        "raw": raw_spec(rows, cols, min(raw_bits, 8)),
        "low": Spec(torch.int16, (of_float32, GROUP * groups)),
        "pairs": Spec(torch.int32, (of_float16, groups)),
        "signs": Spec(torch.int16, (of_float16, groups)),
    }
    return lay_end_to_end(specs, payload=1)


def coded_bits(stored: torch.Tensor) -> torch.Tensor:
    """Returns the 16 bits of each weight that kernels/exponents.py takes apart."""
    bits = as_bits(stored)
    if stored.dtype == torch.bfloat16:
        return bits
    if stored.dtype == torch.float16:
        return bits & _FLOAT16_CODED
    if stored.dtype == torch.float32:
        return _half_of_each(bits, 1).contiguous()
    return torch.stack([bits & 7 | bits >> 4 & 8, bits & 0x78], -1).view(torch.int16).squeeze(-1)


def with_planes(stored: torch.Tensor, taken: Sections) -> Sections:
    """Completes the sections that were `taken` from `coded_bits`. `raw` is then the payload."""
    if stored.dtype == torch.bfloat16:
        return taken
    (rows, cols), bits, (raw_bits,) = stored.shape, as_bits(stored), raw_widths_of(stored.dtype)
    payload = taken["raw"].new_zeros(raw_spec(rows, cols, raw_bits).shape)
    sections = plane_sections(rows, cols, raw_bits).items()
    planes = {name: section.view([payload, payload]) for name, section in sections}
    if raw_bits == FLOAT8_BITS:
        nibbles = taken["raw"].view(torch.int16)
        planes["raw"].view(torch.int8).copy_(nibbles | nibbles >> 4)
        return {**taken, "raw": payload}
    planes["raw"].copy_(taken["raw"])
    if raw_bits == FLOAT32_BITS:
        planes["low"][:, :cols] = _half_of_each(bits, 0)
        return {**taken, "raw": payload}
    tail, high = taken["tail"].clone(), _half_of_each(bits, 1).clone()
    positions = tail[:-1] >> 16
    tail[:-1] |= bits.view(-1)[positions].long() & 0xFFFF
    high.view(-1)[positions] = 0
    for chunk in row_chunks(high):
        planes["pairs"][chunk], planes["signs"][chunk] = _pairs_and_signs(high[chunk])
    return {**taken, "raw": payload, "tail": tail}


def _half_of_each(bits: torch.Tensor, half: int) -> torch.Tensor:
    """Returns a view of the low half (0) or the high half (1) of each integer."""
    halves = bits.unsqueeze(-1).view(torch.int16 if bits.dtype == torch.int32 else torch.int8)
    return halves[..., half]


def _pairs_and_signs(high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Packs the high bytes of float16 weights. It takes four at a time, which is faster."""
    groups = ceil_div(high.shape[1], GROUP)
    words = pad(high, (0, -high.shape[1] % GROUP)).view(torch.int32).view(-1, groups, 4).unbind(-1)
    pairs, signs = torch.zeros_like(words[0]), torch.zeros_like(words[0])
    for k, word in enumerate(words):
        pairs |= (word & 0x03030303) << 2 * k
        signs |= word >> 7 - k & 0x01010101 << k
    return pairs, signs | signs >> 12


def stored_bits(coded: torch.Tensor, sections: Sections, raw_bits: int) -> torch.Tensor:
    """Undoes `coded_bits`, in plain PyTorch. `coded` has its escapes already."""
    rows, cols = coded.shape
    if raw_bits == FLOAT8_BITS:
        return (coded >> 8 | coded & 7 | (coded & 8) << 4).to(torch.int8)
    if raw_bits == FLOAT32_BITS:
        return coded.int() << 16 | sections["low"][:, :cols].int() & 0xFFFF
    if raw_bits == FLOAT16_BITS:
        pairs, signs = (
            sections[name].unsqueeze(-1) >> torch.tensor(places, device=coded.device)
            for name, places in FIELD_PLACES.items()
        )
        loose = ((signs & 1) << 15 | (pairs & 3) << 8).view(rows, -1)[:, :cols].to(torch.int16)
        escapes = sections["tail"][: int(sections["escape_starts"][-1])] >> 16
        return coded | loose.flatten().index_fill(0, escapes, 0).view(rows, cols)
    return coded
