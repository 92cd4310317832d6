import copy
import gc
import math
import re

import accelerate
import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import SparseWarning
from hf_sparse.hosts.transformers import experts
from hf_sparse.nn import layers
from hf_sparse.nn.binding import Binding
from hf_sparse.nn.slots import compressed_slots
from tests.support.models import QUERY, formats, load_compressed, outputs
from tests.support.tensors import assert_same_bits

peft = pytest.importorskip("peft")

TOKENS = torch.arange(3, 63).view(4, 15)
ADAPTED = {"gpt2": ["c_attn", "c_fc"], "t5": ["q", "wo"]}


def with_lora(model, architecture):
    torch.manual_seed(0)
    targets, is_conv = ADAPTED.get(architecture, ["q_proj", "o_proj"]), architecture == "gpt2"
    config = peft.LoraConfig(
        r=4, target_modules=targets, fan_in_fan_out=is_conv, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def twins(folder, architecture, **settings):
    dense = hf_sparse.load(folder)
    model = load_compressed(folder, type(dense), **settings)
    assert len(formats(model)) >= 8
    return with_lora(dense, architecture), with_lora(model, architecture)


@pytest.mark.parametrize("mode", ["plain", "checkpointing", "autocast"])
@pytest.mark.parametrize("architecture", ["tied_llama", "gpt2", "t5", "qwen3_moe", "gpt_oss"])
def test_lora_gradients_equal_the_dense_models(architecture, mode, checkpoint):
    gradients = []
    for model in twins(checkpoint(architecture), architecture, embeddings=True):
        if mode == "checkpointing":
            model.gradient_checkpointing_enable()
        extra = {"decoder_input_ids": TOKENS} if architecture == "t5" else {}
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=mode == "autocast"):
            loss = model.train()(input_ids=TOKENS, labels=TOKENS, use_cache=False, **extra).loss
        loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert gradients[0].keys() == gradients[1].keys()
    for name, expected in gradients[0].items():
        assert expected.any()
        assert_same_bits(gradients[1][name], expected)


@pytest.mark.parametrize("architecture", ["tied_llama", "qwen3_moe"])
def test_no_dense_weight_is_kept_for_the_backward_pass(architecture, checkpoint, monkeypatch):
    model, decoded = twins(checkpoint(architecture), architecture, embeddings=True)[1], []
    to_dense = layers.to_dense

    def recording(*args):
        weight = to_dense(*args)
        decoded.append(torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()))
        return weight

    for module in (layers, experts):
        monkeypatch.setattr(module, "to_dense", recording)
    # A product inside the kernel makes no dense weight that could be kept.
    monkeypatch.setattr(Binding, "multiply", lambda *args, **kwargs: None)
    loss = model(input_ids=TOKENS, labels=TOKENS).loss
    gc.collect()
    assert len(decoded) >= 13 and all(weight.expired() for weight in decoded)
    loss.backward()


def test_trainer_learns_what_it_does_on_the_dense_model(checkpoint, tmp_path):
    models = twins(checkpoint(), "llama")
    before, data = outputs(models[0]), [{"input_ids": row, "labels": row} for row in TOKENS]
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    settings |= {"gradient_checkpointing": True, "bf16": True, "use_cpu": True, "save_steps": 3}
    for model in models:
        arguments = tf.TrainingArguments(tmp_path, report_to=[], **settings)
        tf.Trainer(model, arguments, train_dataset=data).train()
    assert not torch.equal(outputs(models[1].eval()), before)
    assert_same_bits(*(outputs(model.eval()) for model in models))

    adapter = tmp_path / "checkpoint-3"
    bases = hf_sparse.load(checkpoint()), load_compressed(checkpoint())
    assert_same_bits(*(outputs(peft.PeftModel.from_pretrained(base, adapter)) for base in bases))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.filterwarnings("ignore:.*fills the zeros:hf_sparse.SparseWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("gpt2", {}), ("llama", {"prune": "2:4", "format": "2:4"})],
    ids=str,
)
def test_merging_gives_the_dense_result_and_stays_compressed(
    architecture, settings, safe, checkpoint, tmp_path
):
    model = load_compressed(checkpoint(architecture), **settings)
    dense, layers = copy.deepcopy(model).dequantize(), formats(model).keys()
    dense, model = (
        with_lora(own, architecture).merge_and_unload(safe_merge=safe) for own in (dense, model)
    )
    model.save_pretrained(tmp_path)
    for own in (model, hf_sparse.load(tmp_path)):
        assert formats(own).keys() == layers
        assert_same_bits(outputs(own), outputs(dense))


def test_merging_into_offloaded_layers(checkpoint):
    dense, model = hf_sparse.load(checkpoint()), load_compressed(checkpoint())
    dense, model = (
        with_lora(dense, "llama"),
        accelerate.cpu_offload(with_lora(model, "llama"), "cpu"),
    )
    assert_same_bits(*(outputs(own.merge_and_unload()) for own in (model, dense)))
    assert model.base_model.model.get_submodule(QUERY).weight.is_meta


ADAPTERS = {
    "pissa": lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"),
    "olora": lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="olora"),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj", "down_proj"], use_dora=True),
    "whole": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp", "lm_head"]),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
    "tied": lambda: peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("is_widened", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_other_adapters_train_and_merge_as_on_the_dense_model(adapter, is_widened, checkpoint):
    folder, results = checkpoint("tied_llama"), []
    for model in (hf_sparse.load(folder), load_compressed(folder, embeddings=True)):
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(model) if is_widened else model
        tuned = peft.get_peft_model(model, config := ADAPTERS[adapter]())
        optimizer = torch.optim.SGD(tuned.parameters(), 1)
        tuned(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        with torch.no_grad():
            results.append([tuned(input_ids=TOKENS).logits])
        if not config.is_prompt_learning:
            results[-1].append(outputs(tuned.merge_and_unload()))
    assert len(formats(model)) >= (9 if adapter == "whole" else 15)
    for expected, found in zip(*results, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("modules", [["q_proj"], []])
@pytest.mark.parametrize(
    ("architecture", "parameter"), [("gpt_oss", "experts.down_proj"), ("llama", "up_proj.weight")]
)
def test_target_parameters_that_are_compressed_are_refused_with_a_remedy_that_works(
    architecture, parameter, modules, checkpoint
):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=modules, target_parameters=[parameter], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    folder = checkpoint(architecture)
    with pytest.raises(RuntimeError, match="PEFT cannot adapt") as refusal:
        adapted(copy.deepcopy(load_compressed(folder)))
    ignored = re.findall(r'ignore=\["(.*)"\]', str(refusal.value))
    expected = outputs(adapted(hf_sparse.load(folder)))
    assert_same_bits(outputs(adapted(load_compressed(folder, ignore=ignored))), expected)


def train(model, parameters):
    optimizer = torch.optim.AdamW(parameters)
    for _ in range(2):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_full_fine_tuning_warns_once(is_filtered, clone, checkpoint):
    model = clone(load_compressed(checkpoint())).to("cpu")
    with pytest.warns(SparseWarning, match=r"14 compressed layers.*LoRA.*dequantize") as warned:
        for _ in range(2):
            train(model, [p for p in model.parameters() if p.requires_grad or not is_filtered])
    assert len(warned) == 1


def test_fine_tuning_a_part_that_has_outlived_its_model_warns(checkpoint):
    base = load_compressed(checkpoint()).model
    with pytest.warns(SparseWarning, match="14 compressed layers"):
        torch.optim.SGD(base.parameters()).step()


def test_training_a_parameter_that_a_layer_has_only_copied_warns(checkpoint):
    layer = load_compressed(checkpoint()).get_submodule(QUERY)
    layer.weight = assigned = torch.nn.Parameter(layer.weight * 2)
    with pytest.warns(SparseWarning, match="keeps a copy"):
        torch.optim.SGD([assigned]).step()


def test_training_a_part_on_purpose_does_not_warn(checkpoint):
    """The tests make an error of any warning of ours."""
    by_optimizer, frozen, restored = (load_compressed(checkpoint()) for _ in range(3))
    before = outputs(frozen)
    train(by_optimizer, by_optimizer.lm_head.parameters())
    frozen.model.requires_grad_(False)
    frozen.load_state_dict(frozen.state_dict(), assign=True)
    train(frozen.to(torch.float32), frozen.parameters())
    train(restored.dequantize(), restored.parameters())
    for model in (by_optimizer, frozen, restored):
        assert not torch.equal(outputs(model).to(before), before)


def test_data_parallel_is_refused_naming_torchrun(checkpoint):
    """This is the step of `replicate` that needs no second card."""
    model = with_lora(load_compressed(checkpoint()), "llama")
    with pytest.raises(RuntimeError, match="torchrun"):
        [module._replicate_for_data_parallel() for module in model.modules()]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss"])
def test_compiled_training_keeps_no_dense_weight(architecture, checkpoint):
    torch.compiler.reset()
    loading = {"experts_implementation": "batched_mm"} if architecture == "gpt_oss" else {}
    base = load_compressed(checkpoint(architecture), loading=loading)
    weights = {slot.weight.float().abs().sum().item() for slot in compressed_slots(base).values()}
    model, saved, gradients = with_lora(base, architecture).eval(), [], []
    for forward in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = forward(input_ids=TOKENS, use_cache=False).logits.float().square().mean()
        gradients.append(
            torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        )
    sums = [tensor.float().abs().sum().item() for tensor in saved if tensor.is_floating_point()]
    assert len(sums) > 20
    assert not any(math.isclose(own, weight, rel_tol=1e-6) for own in sums for weight in weights)
    torch.testing.assert_close(*gradients, rtol=0.05, atol=1e-3)


def test_a_whole_classifier_stays_dense_and_can_be_trained(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    cls = tf.RobertaForSequenceClassification
    cls(tf.RobertaConfig(**sizes)).bfloat16().save_pretrained(tmp_path)
    model = load_compressed(tmp_path, cls, embeddings=True)
    assert len(formats(model)) >= 8
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    model(input_ids=TOKENS, labels=torch.tensor([0, 1, 0, 1])).loss.backward()
    assert model.classifier.modules_to_save["default"].dense.weight.grad.any()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_pefts_widening_to_float32(architecture, checkpoint):
    models = hf_sparse.load(checkpoint(architecture)), load_compressed(checkpoint(architecture))
    assert_same_bits(*(outputs(peft.prepare_model_for_kbit_training(model)) for model in models))


def test_an_embeddings_adapter_moves_to_the_dense_model(checkpoint, tmp_path):
    config = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(load_compressed(checkpoint(), embeddings=True), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    dense = peft.PeftModel.from_pretrained(hf_sparse.load(checkpoint()), tmp_path)
    assert_same_bits(outputs(dense), outputs(model))
