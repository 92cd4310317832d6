"""Guesses at a model's arguments, from its signatures and its config."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

Arguments = dict[str, Any]

# A tower is called by itself, since the text would need a placeholder for each of its features.
TOWERS = ("get_image_features", "get_audio_features")

_LENGTH = 12


def guesses(model: PreTrainedModel, method: str) -> Iterator[Arguments]:
    """Those that reach more of the model come first. Each has only what the method accepts."""
    accepted, config = inspect.signature(getattr(model, method)).parameters, model.config
    torch.manual_seed(0)
    tokens = torch.arange(5, 5 + _LENGTH)[None]
    plain = dict.fromkeys(("input_ids", "decoder_input_ids", "qformer_input_ids"), tokens)
    text = plain | {"attention_mask": _ones(1, _LENGTH), "bbox": _ones(1, _LENGTH, 4)}
    plain |= {"use_cache": False}
    media = [*_images(config), *_sounds(config), *_others(config, tokens)]
    media = [each for each in media if next(iter(each)) in accepted]
    has_tower = method == "forward" and any(hasattr(model, name) for name in TOWERS)
    candidates = [text] if has_tower and model.can_generate() else []
    candidates += [text | each for each in [*media, {}]]
    candidates += [plain | each for each in [*media, {}]] + media
    seen = []
    for candidate in candidates:
        arguments = {key: value for key, value in candidate.items() if key in accepted}
        shapes = {key: getattr(value, "shape", value) for key, value in arguments.items()}
        if arguments and shapes not in seen:
            seen.append(shapes)
            yield arguments


def _images(config: PreTrainedConfig) -> Iterator[Arguments]:
    config = getattr(config, "vision_config", None) or config
    channels, frames = _field(config, "num_channels", 3), _field(config, "num_frames", 2)
    size = _pair(_field(config, "image_size img_size", 128))
    patch = _pair(_field(config, "patch_size", 16))[0]
    grid, flat = torch.tensor([[1, 4, 4]]), channels * patch * patch
    for shape in (
        (flat * _field(config, "temporal_patch_size", 2),),
        (flat,),
        (channels, patch, patch),
    ):
        patches = _noise(16, *shape)
        yield {"image_grid_thw": grid, "pixel_values": patches}
        yield {"grid_thw": grid, "pixel_values": patches, "hidden_states": patches}
    patches, places = _noise(1, 36, flat), torch.cartesian_prod(*[torch.arange(6)] * 2)[None]
    shapes = torch.tensor([[6, 6]])
    yield {"spatial_shapes": shapes, "pixel_values": patches, "pixel_attention_mask": _ones(1, 36)}
    yield {"pixel_position_ids": places, "pixel_values": patches}
    yield {"image_position_ids": places, "pixel_values": patches}
    # A small image is much faster, where the model takes one.
    for height, width in (_pair(max(64, 4 * patch)), size):
        sizes = torch.tensor([[height, width]])
        for counts in ((), (frames,), (2,)):
            yield {
                "pixel_values": _noise(1, *counts, channels, height, width),
                "image_sizes": sizes,
            }
    seen_by = _ones(1, _LENGTH, 1)
    yield {"image_attention_mask": seen_by, "pixel_values": _noise(1, 1, channels, *size)}
    yield {"pixel_values_videos": _noise(1, frames, channels, *size)}


def _sounds(config: PreTrainedConfig) -> Iterator[Arguments]:
    config = getattr(config, "audio_config", None) or config
    names = (
        "num_mel_bins input_feat_per_channel feature_projection_input_dim input_feat_size input_dim"
    )
    bins, frames = _field(config, names, 80), 2 * _field(config, "max_source_positions", 50)
    for shape, length in (((bins, frames), frames), ((64, bins), 64)):
        masks = dict.fromkeys(("input_features_mask", "attention_mask"), _ones(1, length))
        yield {"input_features": _noise(1, *shape), **masks}
        yield {"input_features": _noise(1, *shape), "attention_mask": None}
    for shape in ((3840,), (1, 3840), (_field(config, "max_length", 1), bins)):
        yield {"input_values": _noise(1, *shape), "attention_mask": None}


def _others(config: PreTrainedConfig, tokens: torch.Tensor) -> Iterator[Arguments]:
    width = _field(config, "hidden_size", 64)
    yield {"inputs": tokens}
    yield {"past_values": _noise(1, _field(config, "context_length", 32), 1)}
    yield {"past_values": _noise(1, 64)}
    yield {
        "flattened_patches": _ones(
            1, _LENGTH, 2 + _field(config, "patch_embed_hidden_size", 0)
        ).bfloat16()
    }
    features = _noise(1, 4, _field(config, "visual_feat_dim", 1))
    yield {"visual_feats": features, "visual_pos": _noise(1, 4, 4)}
    length = _field(config, "context_length", 1) + max(_field(config, "lags_sequence", [0]))
    yield {
        "past_time_features": _noise(1, length, 0),
        "past_values": _noise(1, length),
        "past_observed_mask": _ones(1, length).bfloat16(),
        "future_values": _noise(1, 4),
        "future_time_features": _noise(1, 4, 0),
    }
    if codebooks := _field(config, "num_codebooks", 0) or len(_field(config, "delay_pattern", [])):
        yield {"decoder_input_ids": tokens.repeat(codebooks, 1)}
    if not _field(config, "vocab_size", 0):
        yield {"hidden_states": _noise(1, width, _LENGTH)}
        yield {"inputs_embeds": _noise(1, _LENGTH, width)}


def _field(config: PreTrainedConfig, names: str, default: Any) -> Any:
    """The first of these fields that is set, in the config or else in its sub-configs."""
    parts = [config.to_dict()]
    for part in parts:
        parts += [value for value in part.values() if isinstance(value, dict)]
    values = (part.get(name) for part in parts for name in names.split())
    return next((value for value in values if value), default)


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def _ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.long)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])
