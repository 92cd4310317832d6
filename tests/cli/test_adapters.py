"""`load` and the commands, given a PEFT adapter's folder."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import hf_sparse
from hf_sparse import CheckpointError, SparseConfig
from tests.support.models import formats, outputs
from tests.support.serving import serving
from tests.support.tensors import assert_same_bits

peft = pytest.importorskip("peft")


def lora(**settings):
    settings = {"target_modules": ["q_proj", "down_proj"], "lora_alpha": 64} | settings
    return peft.LoraConfig(init_lora_weights=False, **settings)


def point(adapter, base, **more):
    path = adapter / "adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": base and str(base)}
    path.write_text(json.dumps(config | more))


@pytest.fixture
def adapter(dense, tmp_path):
    model = peft.get_peft_model(hf_sparse.load(dense), lora(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def expected(adapter, dense):
    logits = outputs(tf.AutoModelForCausalLM.from_pretrained(adapter))
    assert not torch.equal(logits, outputs(hf_sparse.load(dense)))
    return logits


@pytest.fixture
def small(dense, run, tmp_path):
    run("compress", dense, tmp_path / "small")
    return tmp_path / "small"


def test_load_takes_any_kind_of_base(adapter, expected, dense, small, run, tmp_path):
    def check(count, **given):
        model = hf_sparse.load(adapter, **given)
        assert sum("lora" not in name for name in formats(model)) == count
        assert_same_bits(outputs(model), expected)

    check(0)
    check(14, quantization_config=SparseConfig())
    run("export", dense, tmp_path / "theirs", "--to", "dfloat11")
    for base, count in ((small, 14), (tmp_path / "theirs", 16)):
        point(adapter, base)
        check(count)
        check(0, dequantize=True)
    model = tf.AutoModelForCausalLM.from_pretrained(adapter, quantization_config=SparseConfig())
    assert_same_bits(outputs(model), expected)
    point(adapter, small)
    assert hf_sparse.load(adapter, matmul="fused").model.layers[0].mlp.up_proj.matmul == "fused"


def test_an_adapter_beside_a_foreign_model_is_applied(adapter, expected, dense, run, tmp_path):
    run("export", dense, tmp_path / "theirs", "--to", "dfloat11")
    for file in adapter.glob("adapter_*"):
        file.rename(tmp_path / "theirs" / file.name)
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "theirs")), expected)


def test_it_is_applied_to_offloaded_layers(adapter, expected, small, tmp_path):
    places = {"model": "disk", "lm_head": "cpu"}
    given = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    assert_same_bits(outputs(hf_sparse.load(adapter, **given)), expected)
    point(adapter, small)
    for load in (hf_sparse.load, tf.AutoModelForCausalLM.from_pretrained):
        model = load(adapter, **given)
        assert_same_bits(outputs(model), expected)
        assert model.hf_device_map == places


def test_a_copy_of_the_config_does_not_hide_it(adapter, expected, dense, small):
    (adapter / "config.json").write_text((dense / "config.json").read_text())
    point(adapter, small)
    assert_same_bits(outputs(hf_sparse.load(adapter)), expected)


def test_each_repository_is_read_at_its_own_revision(adapter, expected, dense, small, hub):
    hub.add("me/base", dense)
    hub.add("me/base", small, branch="small")
    point(adapter, "me/base", revision="small")
    hub.add("me/adapter", adapter, branch="v2", subfolder="last")
    model = hf_sparse.load("me/adapter", revision="v2", subfolder="last")
    assert len(formats(model)) == 14
    assert_same_bits(outputs(model), expected)


def test_the_task_chooses_the_class_and_the_labels(dense, small, tmp_path):
    base = tf.AutoModelForSequenceClassification.from_pretrained(dense, num_labels=5)
    peft.get_peft_model(base, lora(task_type="SEQ_CLS")).save_pretrained(folder := tmp_path / "a")
    base = tf.AutoModelForSequenceClassification.from_pretrained(dense, num_labels=5)
    twin = peft.PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=False)
    point(folder, small)
    assert_same_bits(outputs(hf_sparse.load(folder)), outputs(twin))


def test_a_learned_prompt(dense, small, run, text, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    twin = peft.get_peft_model(hf_sparse.load(dense), config).eval()
    twin.save_pretrained(tmp_path / "a")
    point(tmp_path / "a", small)
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "a")), outputs(twin))
    assert "Perplexity" in run("eval", tmp_path / "a", "--text", text, "--length", "16").out


def trained(base, config, folder, cls=tf.AutoModelForCausalLM, **loading):
    """Saves an adapter whose every tensor has changed, and gives PEFT's own outputs for it."""
    loading |= {"dtype": torch.float32}
    model = peft.get_peft_model(cls.from_pretrained(base, **loading), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder)
    return outputs(peft.PeftModel.from_pretrained(cls.from_pretrained(base, **loading), folder))


def added_afterwards(folder, **loading):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    (model := hf_sparse.load(base, **loading)).load_adapter(str(folder))
    return model


ROUTES = (hf_sparse.load, tf.AutoModelForCausalLM.from_pretrained, added_afterwards)


@pytest.mark.parametrize(
    ("settings", "places"),
    [
        ({"use_dora": True}, None),
        ({"modules_to_save": ["up_proj"]}, None),
        ({"modules_to_save": ["lm_head"]}, {"model": "cpu", "lm_head": "disk"}),
        ({"modules_to_save": ["input_layernorm"]}, {"model": "disk", "lm_head": "cpu"}),
    ],
    ids=str,
)
def test_every_tensor_arrives_by_every_route(settings, places, dense, small, tmp_path):
    expected = trained(dense, lora(task_type="CAUSAL_LM", **settings), folder := tmp_path / "a")
    given = {"dtype": torch.float32, "device_map": places, "offload_folder": tmp_path / "disk"}
    assert_same_bits(outputs(hf_sparse.load(folder, **given)), expected)
    point(folder, small)
    for load in ROUTES:
        model = load(folder, **given)
        for _ in range(2):  # The first call offloads each layer again.
            assert_same_bits(outputs(model), expected)
    model.disable_adapters()
    assert_same_bits(outputs(model), outputs(hf_sparse.load(dense, dtype=torch.float32)))


def test_trained_biases_arrive_in_offloaded_layers(checkpoint, run, tmp_path):
    config = lora(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, bias="all")
    expected = trained(checkpoint("gpt2"), config, folder := tmp_path / "a")
    run("compress", checkpoint("gpt2"), tmp_path / "small")
    point(folder, tmp_path / "small")
    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "drop", "ln_f")}
    places |= {"transformer.h": "disk", "lm_head": "cpu"}
    for load in ROUTES:
        model = load(folder, dtype=torch.float32, device_map=places, offload_folder=tmp_path / "d")
        assert_same_bits(outputs(model), expected)


def test_dora_on_an_offloaded_layer_is_refused(dense, small, tmp_path):
    trained(dense, lora(task_type="CAUSAL_LM", use_dora=True), folder := tmp_path / "a")
    point(folder, small)
    for load in ROUTES:
        with pytest.raises(CheckpointError, match="DoRA.*Keep it on a device"):
            load(folder, device_map={"": "disk"}, offload_folder=tmp_path / "disk")


def test_a_new_head_on_disk_is_refused(dense, tmp_path):
    trained(dense, lora(task_type="SEQ_CLS"), tmp_path / "a", tf.AutoModelForSequenceClassification)
    places = {"model": "cpu", "score": "disk"}
    with pytest.raises(CheckpointError, match="score.weight is new.*device_map"):
        hf_sparse.load(tmp_path / "a", device_map=places, offload_folder=tmp_path / "disk")


@pytest.mark.parametrize("kind", ["vera", "classifying prompt"])
def test_kinds_that_only_peft_can_hold(kind, dense, small, tmp_path):
    folder = tmp_path / "a"
    if kind == "vera":
        expected = trained(dense, peft.VeraConfig(task_type="CAUSAL_LM", r=4), folder)
    else:
        config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
        cls = tf.AutoModelForSequenceClassification
        expected = trained(dense, config, folder, cls, num_labels=3)
    point(folder, small)
    assert_same_bits(outputs(hf_sparse.load(folder, dtype=torch.float32)), expected)
    places = {"model": "disk", "lm_head" if kind == "vera" else "score": "cpu"}
    with pytest.raises(CheckpointError, match="offloads nothing"):
        hf_sparse.load(folder, device_map=places, offload_folder=tmp_path / "disk")
    edit_adapter(folder, lambda tensors: tensors.update(stray=torch.ones(2)))
    with pytest.raises(CheckpointError, match="stray, which the model cannot take"):
        hf_sparse.load(folder)


def edit_adapter(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()
    save_file(tensors, path)


@pytest.mark.parametrize("layer", ["up_proj", "down_proj", "down_proj.base_layer"])
def test_a_changed_compressed_weight_is_refused_by_every_route(layer, adapter, dense, small):
    shape = (
        hf_sparse.load(dense).model.layers[0].mlp.get_submodule(layer.split(".")[0]).weight.shape
    )
    key = f"base_model.model.model.layers.0.mlp.{layer}.weight"
    edit_adapter(adapter, lambda tensors: tensors.update({key: torch.ones(shape)}))
    point(adapter, small)
    for load in ROUTES:
        with pytest.raises(CheckpointError, match=f"its own model.layers.0.mlp.{layer}.weight"):
            load(adapter)


def test_a_tensor_that_goes_astray_is_refused_by_every_route(adapter, small):
    edit_adapter(adapter, lambda own: own.update({"x" + min(own): own.pop(min(own))}))
    point(adapter, small)
    for load in ROUTES:
        with pytest.raises(CheckpointError, match="cannot take"):
            load(adapter)


def test_whole_weights_in_an_adapter_are_never_dropped(dense, tmp_path):
    model, folder = peft.get_peft_model(hf_sparse.load(dense), lora()), tmp_path / "a"
    given = {"quantization_config": SparseConfig(embeddings=True)}
    model.save_pretrained(folder, save_embedding_layers=True)
    assert_same_bits(outputs(hf_sparse.load(folder, **given)), outputs(hf_sparse.load(folder)))
    model.get_output_embeddings().weight.data[3] += 1
    model.save_pretrained(folder, save_embedding_layers=True)
    for load in (hf_sparse.load, tf.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(CheckpointError, match="its own lm_head.weight.*embeddings"):
            load(folder, **given)


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (lambda tensors, key: tensors.pop(key), "lacks model.layers.0"),
        (lambda tensors, key: tensors.update({key: tensors[key][:1]}), "where the model needs"),
        (lambda tensors, key: tensors.update({"x" + key: tensors[key] + 1}), "cannot take"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(damage, told, adapter):
    edit_adapter(adapter, lambda tensors: damage(tensors, min(tensors)))
    with pytest.raises(CheckpointError, match=told):
        hf_sparse.load(adapter)


def test_a_base_that_is_not_there_is_named(adapter, small, hub, run, fails, tmp_path):
    for base in (None, tmp_path / "moved", "me/missing", adapter):
        point(adapter, base)
        with pytest.raises(CheckpointError, match="PEFT adapter.*base_model_name_or_path"):
            hf_sparse.load(adapter)
    assert "--base MODEL" in fails("generate", adapter, "w5")
    run("generate", adapter, "w5", "--base", small, "--max-new-tokens", "1")


def test_generate_and_eval_apply_it(adapter, dense, small, run, text):
    def results(folder):
        flags = ("--json", "--device", "cpu")
        told = run("generate", folder, "w5 w6", "--max-new-tokens", "6", *flags).out
        scored = run("eval", folder, "--text", text, "--length", "16", "--samples", "2", *flags).out
        return json.loads(told)["tokens"], json.loads(scored)["perplexity"]

    adapted, plain = results(adapter), results(dense)
    point(adapter, small)
    assert results(adapter) == adapted and adapted[0] != plain[0] and adapted[1] != plain[1]


def test_bench_times_it_over_its_base(adapter, small, run, tmp_path, monkeypatch):
    point(adapter, small)
    timed, row = [], {"tokens_per_second": 1.0, "peak_bytes": 1}
    monkeypatch.setattr("hf_sparse.bench.models._measure", lambda m, *_: timed.append(m) or row)
    monkeypatch.setattr("hf_sparse.cli.commands.bench._publish", lambda *_: None)
    run("bench", adapter, "--only", "model", "--formats", "fixed12", "--output", tmp_path / "out")
    assert len(timed) > 1 and all(model.peft_config for model in timed)
    assert [len(formats(model)) for model in timed[:2]] == [0, 14]


def test_the_commands_that_write_never_drop_it(adapter, small, run, fails, tmp_path):
    point(adapter, small)
    out = tmp_path / "out"
    assert "merge_and_unload" in fails("export", adapter, out, "--to", "dfloat11")
    assert "merge_and_unload" in fails(
        "prune", adapter, out, "--method=magnitude", "--sparsity=2:4"
    )
    assert f"adapter for {small}" in fails("decompress", adapter, out)
    assert not out.exists()
    assert f"This checks {small}" in run("verify", adapter).err
    assert f"Inspect {small}" in run("inspect", adapter).err

    tensors = load_file(path := adapter / "adapter_model.safetensors")
    sparse = {key: tensor * (tensor > 0) + 0.0 for key, tensor in tensors.items()}
    path.unlink()
    save_file(sparse, path)  # Without zeros, float32 would not shrink.
    expected = outputs(hf_sparse.load(adapter))
    assert f"compress {small}" in run("compress", adapter, out).err
    assert "OK: 8 compressed" in run("verify", out).out
    assert_same_bits(outputs(hf_sparse.load(out)), expected)
    run("decompress", out, tmp_path / "back")
    for file in adapter.iterdir():
        assert (tmp_path / "back" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.slow
def test_it_is_served_under_its_own_name(adapter, dense, small, hub, run, tmp_path):
    pytest.importorskip("uvicorn")
    openai = pytest.importorskip("openai")

    def generated(folder):
        flags = ("--max-new-tokens", "8", "--device", "cpu", "--json")
        return json.loads(run("generate", folder, "w5 w6", *flags).out)["text"]

    expected = generated(adapter)
    hub.add("me/small", small)
    point(adapter, "me/small")
    hub.add("me/adapter", adapter)
    with (
        serving(hub, tmp_path, "--device", "cpu", "me/adapter") as url,
        openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client,
    ):
        chat = [{"role": "user", "content": "w5 w6"}]
        reply = client.chat.completions.create(
            model="me/adapter", messages=chat, max_tokens=8, temperature=0
        )
    assert reply.choices[0].message.content == expected != generated(dense)
