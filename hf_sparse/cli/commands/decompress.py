"""`hf-sparse decompress`."""

from argparse import Namespace
from pathlib import Path

from tqdm import tqdm
from transformers.utils import CONFIG_NAME

from hf_sparse.checkpoint.staging import staged
from hf_sparse.checkpoint.writer import write_shards
from hf_sparse.cli.output import announce
from hf_sparse.cli.rewriting import open_source, shard_bytes
from hf_sparse.convert.dense_model import copy_description, dense_config, dense_tensors


def decompress(args: Namespace) -> None:
    source = open_source(args)
    source.require_compressed()
    tensors, size = dense_tensors(source), shard_bytes(args)
    with staged(Path(args.destination), args.force) as folder:
        groups = ({key: tensors[key].read()} for key in tqdm(tensors, "Decompressing"))
        write_shards(groups, folder, size)
        # Last, since nothing loads without it.
        dense_config(source, tensors).to_json_file(folder / CONFIG_NAME)
        copy_description(source, folder)
    announce(args)
