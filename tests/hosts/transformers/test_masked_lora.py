"""LoRA under `keep_sparsity`: its update is masked, wherever the adapter goes."""

import copy
import inspect
import json
import pickle

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import CheckpointError, SparseWarning, keep_sparsity
from tests.support.models import QUERY, formats, load_compressed, outputs
from tests.support.training import (
    TOKENS,
    assert_same_zeros,
    pruned_among,
    train,
    trainer_for,
    weights_of,
)

peft = pytest.importorskip("peft")


@pytest.fixture
def base(checkpoint):
    def load(architecture="llama", dtype=torch.float32, sparsity="2:4"):
        return load_compressed(checkpoint(architecture, dtype), prune=sparsity)

    return load


def lora(**more):
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**settings | more)


def adapt(model, **more):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**more))


@pytest.mark.parametrize(
    ("architecture", "dtype", "is_dense", "safe"),
    [
        ("llama", torch.float32, False, False),
        ("llama", torch.bfloat16, False, True),
        ("llama", torch.float16, True, False),
        ("gpt2", torch.float32, False, False),
        ("gpt2", torch.float32, True, True),
    ],
)
def test_merging_keeps_the_zeros_and_the_outputs(architecture, dtype, is_dense, safe, base):
    model = base(architecture, dtype)
    model = model.dequantize() if is_dense else model
    before, stored, untrained = pruned_among(weights_of(model)), formats(model), outputs(model)
    conv = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_bias": True}
    more = conv if architecture == "gpt2" else {"lora_alpha": 128}
    model = train(keep_sparsity(adapt(model, init_lora_weights=True, use_rslora=True, **more)))
    trained, close = outputs(model), 1e-5 if dtype == torch.float32 else 2e-2
    assert (trained - untrained).abs().max() > 0.2
    merged = model.merge_and_unload(safe_merge=safe)
    assert_same_zeros(merged, before)
    assert formats(merged).keys() == stored.keys()
    torch.testing.assert_close(outputs(merged), trained, rtol=0, atol=close)


def test_the_gradients_are_those_of_a_masked_update_and_no_matrix_is_kept(base):
    layer = keep_sparsity(adapt(base())).base_model.model.model.layers[0].mlp.down_proj
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    weight, x, saved = layer.weight.clone(), torch.randn(3, 144, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = layer(x)
    assert max(own.numel() for own in saved) < weight.numel() / 8
    expected = x @ (weight + 2 * (up @ down) * (weight != 0)).T
    torch.testing.assert_close(
        *(torch.autograd.grad(own.square().sum(), (x, down, up)) for own in (out, expected))
    )


def test_checkpointing_autocast_and_dropout_train(base):
    model = keep_sparsity(adapt(base(), lora_dropout=0.1)).train()
    gradients = []
    for _ in range(2):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            loss = model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
        model.zero_grad()
        loss.backward()
        gradients.append([own.grad for own in model.parameters() if own.requires_grad])
        model.gradient_checkpointing_enable()
    assert all(own.any() for own in gradients[0])
    torch.testing.assert_close(*gradients)


def test_a_weight_that_a_merge_cancels_comes_back(base):
    model = keep_sparsity(adapt(base(), lora_alpha=4))
    layer, before = model.base_model.model.get_submodule(QUERY), weights_of(model)
    layer.lora_B["default"].weight.data[:] = torch.eye(64, 4)
    layer.lora_A["default"].weight.data[:] = -layer.weight[:4]
    model.merge_adapter()
    assert_same_zeros(model, before)
    model.unmerge_adapter()
    assert_same_zeros(model, before)
    torch.testing.assert_close(weights_of(model), before, rtol=0, atol=1e-6)


def test_later_adapters_and_copies_are_masked_but_no_other_model_is(base):
    expected, config = outputs(keep_sparsity(adapt(base()))), lora()
    models = [keep_sparsity(base()), base()]
    for index, model in enumerate(models):
        torch.manual_seed(0)
        models[index] = peft.get_peft_model(model, config)
    for model in (models[0], copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))):
        assert torch.equal(outputs(model), expected)
    assert not torch.allclose(outputs(models[1]), expected, atol=1e-2)


def test_mixed_batches_and_combined_adapters_are_masked(base, tmp_path):
    model = keep_sparsity(adapt(base())).eval()
    model.save_pretrained(tmp_path)
    expected = model(TOKENS).logits
    model = peft.PeftModel.from_pretrained(base(), tmp_path)
    torch.testing.assert_close(model(TOKENS, adapter_names=["default"] * 4).logits, expected)
    model.add_weighted_adapter(["default"] * 2, [0.5, 0.5], "sum", "cat")
    model.set_adapter("sum")
    torch.testing.assert_close(model(TOKENS).logits, expected)
    model.add_adapter("plain", lora())
    with pytest.raises(ValueError, match="mask them all"):
        model.add_weighted_adapter(["default", "plain"], [0.5, 0.5], "mix", "cat")
    with pytest.raises(ValueError, match="masked one first"):
        model.merge_adapter(["plain", "default"])
    with pytest.warns(SparseWarning, match="fills the zeros"):
        model.merge_adapter(["plain"])
    model.unmerge_adapter()
    with pytest.raises(RuntimeError, match="filled the zeros"):
        model(TOKENS)


def test_a_saved_adapter_is_masked_however_it_is_loaded(base, tmp_path):
    base().save_pretrained(tmp_path / "base")
    model = hf_sparse.load(tmp_path / "base")
    model.add_adapter(lora())
    keep_sparsity(model).save_pretrained(folder := tmp_path / "adapter")
    expected = outputs(model)
    (plain := base()).load_adapter(str(folder))
    (existing := adapt(base())).load_adapter(folder, "default")
    loaded = peft.PeftModel.from_pretrained(base(), folder)
    for own in (
        *(plain, existing, loaded, hf_sparse.load(folder)),
        peft.PeftModel.from_pretrained(base().dequantize(), folder, config=lora()),
        tf.AutoModelForCausalLM.from_pretrained(folder),
    ):
        torch.testing.assert_close(outputs(own), expected)
    loaded.save_pretrained(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "again").merge_and_unload()
    torch.testing.assert_close(outputs(again), expected)


def test_a_saved_adapter_is_refused_where_it_would_run_unmasked(base, checkpoint, tmp_path):
    keep_sparsity(adapt(base())).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="onto the pruned model"):
        peft.PeftModel.from_pretrained(hf_sparse.load(checkpoint()), tmp_path)
    with pytest.raises(ValueError, match="cannot be swapped"):
        peft.utils.hotswap.hotswap_adapter(adapt(base()), str(tmp_path), "default")
    # This is the config that PEFT makes of the file when hf_sparse is not imported.
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    known = inspect.signature(peft.LoraConfig).parameters
    with pytest.raises(ValueError, match="Import hf_sparse"):
        peft.get_peft_model(base(), peft.LoraConfig(**{k: saved[k] for k in saved if k in known}))


def test_masking_an_adapter_as_it_loads_warns(base, tmp_path):
    adapt(base()).save_pretrained(tmp_path)
    with pytest.warns(SparseWarning, match="trained without a mask"):
        model = peft.PeftModel.from_pretrained(keep_sparsity(base()), tmp_path)
    with pytest.warns(SparseWarning, match="trained without a mask"):
        model.load_adapter(tmp_path, "default")


def test_trainer_resumes_masked_without_being_told(base, tmp_path):
    whole, resumed = keep_sparsity(adapt(base())), adapt(base())
    trainer_for(whole, tmp_path).train()
    trainer_for(resumed, tmp_path / "again").train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(outputs(resumed), outputs(whole))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        (lora(use_dora=True), "Dora cannot be masked. Use plain LoRA"),
        (lora(init_lora_weights="pissa"), "default init_lora_weights"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "Use a LoraConfig"),
        (lora(target_modules=[], target_parameters=["experts.down_proj"]), "only Linear layers"),
    ],
)
def test_what_cannot_be_masked_is_refused(config, remedy, is_first, base):
    model, config = base("mixtral").dequantize(), copy.deepcopy(config)
    with pytest.raises(ValueError, match=remedy):
        keep_sparsity(peft.get_peft_model(keep_sparsity(model) if is_first else model, config))


def test_an_offloaded_layer_is_refused(base):
    model = keep_sparsity(adapt(base()))
    layer = model.base_model.model.get_submodule(QUERY)
    pytest.importorskip("accelerate").cpu_offload(layer.base_layer, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="offloaded"):
        outputs(model)
    with pytest.raises(ValueError, match="offloaded"):
        keep_sparsity(model)


def test_ia3_and_a_copy_to_train_keep_the_zeros(base):
    model = keep_sparsity(base())
    before = pruned_among(weights_of(model))
    config = peft.IA3Config(
        target_modules=["q_proj"], feedforward_modules=[], modules_to_save=["o_proj"]
    )
    assert_same_zeros(train(peft.get_peft_model(model, config)).merge_and_unload(), before)


@pytest.mark.parametrize("is_dense", [False, True])
def test_merging_an_unmasked_adapter_warns_once(is_dense, base):
    model = adapt(base().dequantize() if is_dense else base())
    with pytest.warns(SparseWarning, match="zeros of 4 pruned layers.*keep_sparsity") as caught:
        model.merge_adapter()
    assert len(caught) == 1
    with pytest.raises(ValueError, match="has filled the zeros"):
        keep_sparsity(model)
    adapt(base(sparsity=None)).merge_and_unload()


def test_torchs_attention_is_refused():
    model = torch.nn.ModuleDict({"attention": torch.nn.MultiheadAttention(8, 2)})
    model["attention"].out_proj.weight.data[:, ::2] = 0
    with pytest.raises(ValueError, match="this is a MultiheadAttention"):
        keep_sparsity(adapt(model, target_modules=["attention"]))
