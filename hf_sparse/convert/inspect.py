"""A report on a checkpoint from its headers, without loading the model."""

import dataclasses
import math

from transformers.core_model_loading import dot_natural_key

from hf_sparse.bits.views import dtype_name
from hf_sparse.checkpoint.checksums import check_listed
from hf_sparse.formats import DENSE
from hf_sparse.hosts.transformers.config_checks import check_fit
from hf_sparse.hosts.transformers.load_compressed import find_weights, make_room
from hf_sparse.hosts.transformers.pretrained import Checkpoint
from hf_sparse.model.report import LayerReport, Report, report, sparsity_of
from hf_sparse.nn.functional import EXACT


def survey(checkpoint: Checkpoint, count_zeros: bool = False) -> Report:
    """Only our own checkpoints record their sparsity. `count_zeros` reads the others' weights."""
    if not checkpoint.contents:
        return _by_tensor(checkpoint, count_zeros)
    outline = checkpoint.outline_for(checkpoint.saving_class, checkpoint.config)
    stored, manifest, has_checksums = checkpoint.contents
    found = find_weights(outline.model, manifest, stored, outline.conversions)
    rows = check_listed(stored, manifest) if has_checksums else {}
    if found:
        check_fit(outline.model, checkpoint.contents, outline.conversions)
    parameters = dict(outline.model.named_parameters(remove_duplicate=False))
    for key, lazy in stored.items():
        name = outline.renamed(key)
        if name in parameters and name not in found and lazy.spec.dtype.is_floating_point:
            parameters[name].data = parameters[name].data.to(lazy.spec.dtype)
    make_room(outline.model, found, EXACT)
    outline.model.tie_weights()

    counts = {
        outline.renamed(key).removesuffix(".weight"): row.nonzeros for key, row in rows.items()
    }
    whole = report(outline.model)
    layers = (
        layer if (count := counts.get(layer.name)) is None or not layer.weights
        else dataclasses.replace(layer, sparsity=1 - count / layer.weights)
        for layer in whole.layers
    )  # fmt: skip
    return Report(tuple(layers), whole.other_nbytes)


def _by_tensor(checkpoint: Checkpoint, count_zeros: bool) -> Report:
    layers, other_nbytes = [], 0
    for key in sorted(checkpoint.tensors, key=dot_natural_key):
        lazy = checkpoint.tensors[key]
        dtype, shape = lazy.spec
        nbytes = lazy.spec.nbytes if lazy.stored_nbytes is None else lazy.stored_nbytes
        if len(shape) < 2 or not math.prod(shape) or key.endswith(".bias"):  # GPT-2's is a mask.
            other_nbytes += nbytes
        else:
            name, format = key.removesuffix(".weight"), lazy.format or DENSE
            note = "8-bit, with scales" if lazy.read_quantized else ""
            sizes = sparsity_of(lazy.read()) if count_zeros else None, nbytes, lazy.spec.nbytes
            layers.append(LayerReport(name, format, shape, dtype_name(dtype), *sizes, note))
    return Report(tuple(layers), other_nbytes)
