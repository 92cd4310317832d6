"""`hf-sparse inspect` and `hf-sparse generate`."""

import json
from argparse import Namespace
from typing import Any

import transformers

from hf_sparse.cli.source import choose_device, open_model
from hf_sparse.integration.report import report


def inspect(args: Namespace) -> None:
    sizes = report(open_model(args.source, args.trust_remote_code))
    print(json.dumps(sizes.to_dict(), indent=2) if args.json else sizes)


def generate(args: Namespace) -> None:
    device = choose_device(args.device)
    model = open_model(args.source, args.trust_remote_code, device_map=device)
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text. Give a language model.")
    tokenizer = _tokenizer(args)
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


def _tokenizer(args: Namespace) -> Any:
    problem = f"{args.source} has no usable tokenizer. Copy the original model's into it."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            args.source, trust_remote_code=args.trust_remote_code
        )
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(problem) from error
    # Without its files, some tokenizer classes load anyway, knowing only their special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(problem)
    return tokenizer
