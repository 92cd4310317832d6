import copy
import gc

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse.hosts.transformers import experts
from hf_sparse.nn import layers
from hf_sparse.nn.binding import Binding
from tests.support.models import formats, load_compressed, outputs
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
def test_merging_needs_dequantize_and_then_gives_the_dense_result(safe, checkpoint):
    dense, model = twins(checkpoint(), "llama")
    with pytest.raises(RuntimeError, match=r"dequantize\(\)"):
        model.merge_and_unload(safe_merge=safe)
    assert_same_bits(outputs(model), outputs(dense))
    model.dequantize()
    assert_same_bits(*(outputs(m.merge_and_unload(safe_merge=safe)) for m in (model, dense)))


def test_an_adapter_for_compressed_experts_is_refused(checkpoint):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["q_proj"],
            target_parameters=["experts.down_proj"],
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    folder = checkpoint("gpt_oss")
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="ignore=.*experts"):
        outputs(adapted(copy.deepcopy(load_compressed(folder))))
    expected = outputs(adapted(hf_sparse.load(folder)))
    assert_same_bits(outputs(adapted(load_compressed(folder, ignore=["re:.*experts"]))), expected)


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
