"""Bit packing in plain PyTorch."""

import torch


def _shifts(big: bool, device: torch.device) -> torch.Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    return 7 - shifts if big else shifts


def packbits(flags: torch.Tensor, packed: torch.Tensor, big: bool) -> None:
    bits = torch.nn.functional.pad(flags != 0, (0, -len(flags) % 8)).view(-1, 8)
    packed.copy_((bits.to(torch.uint8) << _shifts(big, flags.device)).sum(1, dtype=torch.uint8))


def unpackbits(packed: torch.Tensor, bits: torch.Tensor, big: bool) -> None:
    bits.copy_((packed[:, None] >> _shifts(big, packed.device)).flatten() & 1)


def segment_packbits(
    flags: torch.Tensor,
    bounds: torch.Tensor,
    byte_bounds: torch.Tensor,
    packed: torch.Tensor,
    big: bool,
) -> None:
    sources = torch.arange(int(bounds[0]), int(bounds[-1]), device=flags.device)
    moves = (8 * byte_bounds - bounds)[:-1].repeat_interleave(bounds.diff())
    padded = flags.new_zeros(8 * len(packed))
    padded[sources + moves] = flags[sources]
    packbits(padded, packed, big)
