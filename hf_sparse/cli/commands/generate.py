"""`hf-sparse generate`."""

import json
from argparse import Namespace
from typing import Any

import transformers

from hf_sparse.cli.devices import choose_device
from hf_sparse.cli.places import source_of
from hf_sparse.convert.loading import load_source, load_tokenizer


def generate(args: Namespace) -> None:
    device, source = choose_device(args.device), source_of(args)
    model: Any = load_source(source, device_map=device, matmul=args.matmul)
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text. Give a language model.")
    tokenizer: Any = load_tokenizer(source)
    if tokenizer.chat_template and not args.raw:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise ValueError("The prompt has no tokens. Give some text to continue.")

    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = model.generate(
        **inputs.to(device),
        max_new_tokens=args.max_new_tokens,
        do_sample=False,
        num_beams=1,
        streamer=None if args.json else streamer,
    )[0]
    if args.json:
        new = tokens[1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(new, skip_special_tokens=True)
        print(json.dumps({"prompt": args.prompt, "text": text, "tokens": new.tolist()}))
