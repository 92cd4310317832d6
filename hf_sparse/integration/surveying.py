"""A report on a checkpoint from its headers, without reading a weight."""

import dataclasses
import math

from hf_sparse.bits.views import dtype_name
from hf_sparse.formats import DENSE
from hf_sparse.integration.checkpoint import Checkpoint
from hf_sparse.integration.checksums import check_listed
from hf_sparse.integration.config import SparseConfig, saved_settings
from hf_sparse.integration.nesting import whole_manifest
from hf_sparse.integration.reloading import find_weights, make_room
from hf_sparse.integration.report import LayerReport, Report, report
from hf_sparse.interop.tensors import open_tensors
from hf_sparse.nn.functional import EXACT


def survey(checkpoint: Checkpoint) -> Report:
    """Only our own checkpoints record their sparsity."""
    if not (saved := saved_settings(checkpoint.config)):
        return _by_tensor(checkpoint)
    outline = checkpoint.outline_for(checkpoint.saving_class, checkpoint.config)
    stored, own = open_tensors(checkpoint.location.weight_files()), SparseConfig.from_dict(saved)
    manifest = whole_manifest(checkpoint.config, own.manifest or {}, stored)
    found = find_weights(outline.model, manifest, stored, outline.conversions)
    rows = check_listed(stored, manifest) if manifest is own.manifest else {}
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


def _by_tensor(checkpoint: Checkpoint) -> Report:
    layers, other_nbytes = [], 0
    for key, lazy in checkpoint.tensors.items():
        dtype, shape = lazy.spec
        nbytes = lazy.spec.nbytes if lazy.stored_nbytes is None else lazy.stored_nbytes
        if len(shape) < 2 or not math.prod(shape):
            other_nbytes += nbytes
        else:
            name, format = key.removesuffix(".weight"), lazy.format or DENSE
            note = "8-bit, with scales" if lazy.read_quantized else ""
            sizes = nbytes, lazy.spec.nbytes
            layers.append(LayerReport(name, format, shape, dtype_name(dtype), None, *sizes, note))
    return Report(tuple(layers), other_nbytes)
