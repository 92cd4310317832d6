"""What relies on Transformers' private parts raises when those change, and old pickles open."""

import pickle

import pytest
from transformers import PreTrainedModel

import hf_sparse
from hf_sparse.hosts.transformers import internals
from tests.support.models import load_compressed


def test_a_private_method_that_is_gone_is_named(checkpoint, monkeypatch):
    for base in PreTrainedModel.__mro__:
        if "_upload_modified_files" in vars(base):
            monkeypatch.delattr(base, "_upload_modified_files")
    with pytest.raises(RuntimeError, match="_upload_modified_files.*Upgrade hf_sparse"):
        load_compressed(checkpoint())


def test_a_caller_that_is_not_there_is_named():
    with pytest.raises(RuntimeError, match="called by `save_pretrained`"):
        internals.argument_of_caller("save_pretrained", "state_dict")


def test_a_loader_that_passes_the_decoded_weights_by_is_refused(checkpoint):
    model = hf_sparse.load(checkpoint())
    internals.supply_tensors(model, internals.Supply({}, {}))
    with pytest.raises(RuntimeError, match="_load_pretrained_model"):
        internals.check_supplied(model)


@pytest.mark.parametrize(
    "old",
    [
        "integration.adapters _ExpertGuard",
        "integration.config SparseConfig",
        "integration.files Location",
        "integration.manifest Dense",
        "integration.quantizer SparseQuantizer",
        "integration.saving drop_guards",
        "integration.saving guard_when_nested",
        "integration.uploading _push",
        "nn.experts CompressedExperts",
        "nn.layers CompressedConv1D",
    ],
)
def test_a_pickle_from_a_release_finds_what_has_moved(old):
    module, name = old.split()
    found = pickle.loads(f"chf_sparse.{module}\n{name}\n.".encode())
    assert found.__name__ == {"_push": "push_saved"}.get(name, name)
