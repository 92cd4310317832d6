"""Dense checkpoints that are sound but unusual: the commands take them whole, or say why not."""

import inspect
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers import dynamic_module_utils

import hf_sparse
from tests.support.models import (
    QUERY,
    build,
    edit_config,
    edit_tensors,
    formats,
    load_compressed,
    outputs,
    without_routes,
)
from tests.support.tensors import assert_same_bits, normal

NORM = "model.norm.weight"
SEQ2SEQ = {"vocab_size": 96, "d_model": 64, "max_position_embeddings": 32}
SEQ2SEQ |= {"pad_token_id": 0, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 128}

OWN_CODE = """
import transformers

class Own(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        print("code of {}")
"""

may_warn = pytest.mark.filterwarnings("always::hf_sparse.SparseWarning")


@pytest.fixture
def round_trip(run, tmp_path):
    def check(source, *flags):
        told = run("compress", source, tmp_path / "small", *flags).err
        run("verify", tmp_path / "small", "--against", source)
        run("decompress", tmp_path / "small", tmp_path / "back")
        for name in ("small", "back"):
            found = outputs(hf_sparse.load(tmp_path / name))
            assert_same_bits(found, outputs(hf_sparse.load(source)))
        return told

    return check


@pytest.mark.parametrize("architecture", ["mixtral", "nomic_bert"])
def test_saved_as_the_model_holds_it(architecture, round_trip, tmp_path):
    build(architecture).save_pretrained(tmp_path / "source", save_original_format=False)
    round_trip(tmp_path / "source")


def test_without_a_tensor_that_the_model_computes(round_trip, tmp_path):
    model = tf.BartForConditionalGeneration(tf.BartConfig(**SEQ2SEQ)).bfloat16()
    model.save_pretrained(tmp_path / "source")
    edit_tensors(tmp_path / "source", lambda tensors: tensors.pop("final_logits_bias"))
    round_trip(tmp_path / "source")


@pytest.mark.parametrize("flags", [[], ["--embeddings"]])
def test_with_a_tensor_that_the_model_never_saves(flags, round_trip, tmp_path):
    model = tf.MarianMTModel(tf.MarianConfig(**SEQ2SEQ)).bfloat16()
    model.save_pretrained(tmp_path / "source")
    positions = {n: -t for n, t in model.state_dict().items() if "embed_positions" in n}
    edit_tensors(tmp_path / "source", lambda tensors: tensors.update(positions))
    round_trip(tmp_path / "source", *flags)


def test_a_config_that_names_its_weights(dense, round_trip, tmp_path):
    tensors = load_file(dense / "model.safetensors")
    save_file(tensors | {NORM: 2 * tensors[NORM]}, dense / "other.safetensors")
    edit_config(dense, lambda config: config.update(transformers_weights="other.safetensors"))
    round_trip(dense)
    for name in ("model.safetensors", "other.safetensors"):
        assert (tmp_path / "back" / name).read_bytes() == (dense / name).read_bytes()


@may_warn
def test_files_that_an_export_leaves_behind_are_named(dense, run, tmp_path):
    (dense / "speech").mkdir()
    (dense / "voices.bin").write_text("")
    for command in (
        ["export", dense, tmp_path / "a", "--to", "dfloat11"],
        ["verify", tmp_path / "a", "--against", dense],
    ):
        assert "also holds speech/, voices.bin, which" in run(*command).err


def test_integers_are_not_rounded_to_floats(dense, run, fails, tmp_path):
    run("compress", dense, tmp_path / "a", "--prune", "0")
    name = f"{QUERY}.weight"
    edit_tensors(dense, lambda tensors: tensors.update({name: tensors[name].view(torch.int16)}))
    assert f"{name} is int16" in fails("export", dense, tmp_path / "b", "--to", "dfloat11")
    run("compress", dense, tmp_path / "c", "--dtype", "float16")
    kept = hf_sparse.load_file(tmp_path / "c/model.safetensors")[name]
    assert_same_bits(kept, load_file(dense / "model.safetensors")[name])
    assert "not torch.int16" in fails("verify", tmp_path / "a", "--against", dense)


def test_a_float8_tensor_widens_exactly(dense, round_trip):
    edit_tensors(dense, lambda held: held.update({NORM: held[NORM].to(torch.float8_e4m3fn)}))
    round_trip(dense)


@may_warn
@pytest.mark.parametrize("command", [["compress"], ["export", "--to", "compressed-tensors"]])
def test_a_cast_never_makes_a_weight_infinite(command, dense, fails, tmp_path):
    edit_tensors(dense, lambda tensors: tensors[NORM].fill_(1e5))
    told = fails(command[0], dense, tmp_path / "out", *command[1:], "--dtype", "float16")
    assert f"{NORM} has values beyond" in told


def test_a_tensor_that_no_load_reads_is_not_cast(dense, run, tmp_path):
    edit_tensors(dense, lambda tensors: tensors.update({"a.masked_bias": torch.tensor(-1e9)}))
    run("compress", dense, tmp_path / "a", "--dtype", "float16", "--prune", 0.5)
    assert hf_sparse.load_file(tmp_path / "a/model.safetensors")["a.masked_bias"] == -1e9


def test_generation_settings_in_the_config_survive(dense, run, tmp_path):
    (dense / "generation_config.json").unlink()
    edit_config(dense, lambda config: config.update(num_beams=4))
    run("compress", dense, tmp_path / "a")
    run("export", dense, tmp_path / "b", "--to", "dfloat11")
    assert [hf_sparse.load(tmp_path / name).generation_config.num_beams for name in "ab"] == [4, 4]
    (tmp_path / "b/generation_config.json").unlink()
    edit_config(tmp_path / "b", lambda config: config.update(num_beams=3))
    assert hf_sparse.load(tmp_path / "b").generation_config.num_beams == 3


def test_an_adapter_beside_its_model_is_copied(dense, run, fails, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(hf_sparse.load(dense), config).save_pretrained(dense)
    run("compress", dense, tmp_path / "small")
    found, expected = (tf.LlamaForCausalLM.from_pretrained(f) for f in (tmp_path / "small", dense))
    assert len(formats(found)) == 14 and found.peft_config
    assert_same_bits(outputs(found), outputs(expected))
    assert "PEFT adapter" in fails("export", dense, tmp_path / "out", "--to", "dfloat11")


def test_only_the_code_of_the_revision_runs(dense, hub, run, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    remote = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    edit_config(dense, lambda config: config.update(remote))
    for branch in ("main", "v1"):
        (dense / "own.py").write_text(OWN_CODE.format(branch))
        hub.add("me/own", dense, branch=branch)
    shown = run("compress", "me/own", tmp_path / "a", "--trust-remote-code", "--revision", "v1").out
    assert "code of v1" in shown and "code of main" not in shown


@pytest.fixture(params=["t5", "tied_llama"])
def with_its_own_head(request, checkpoint, tmp_path):
    """As Flan-T5: the config ties the head, and the files do not."""
    source = shutil.copytree(checkpoint(request.param), tmp_path / "source")
    edit_tensors(source, lambda held: held.update({"lm_head.weight": normal((96, 64))}))
    return source


@pytest.mark.parametrize("flags", [[], ["--embeddings"]])
def test_a_head_of_its_own_is_kept_and_counted(flags, with_its_own_head, round_trip, run, tmp_path):
    round_trip(with_its_own_head, *flags)
    model = hf_sparse.load(tmp_path / "small")
    model.tie_weights()
    assert run("inspect", tmp_path / "small").out == f"{without_routes(hf_sparse.report(model))}\n"
    assert_same_bits(outputs(model.dequantize()), outputs(hf_sparse.load(with_its_own_head)))


@pytest.mark.parametrize("flags", [[], ["--embeddings"]])
def test_a_head_of_its_own_survives_pruning(flags, with_its_own_head, run, tmp_path):
    pruning = ["--method", "magnitude", "--sparsity", "0.5"]
    run("prune", with_its_own_head, tmp_path / "pruned", *pruning, *flags)
    head = load_file(with_its_own_head / "model.safetensors")["lm_head.weight"]
    assert_same_bits(hf_sparse.load(tmp_path / "pruned").lm_head.weight.clone(), head)


def test_a_head_of_its_own_in_a_foreign_checkpoint(with_its_own_head, run, tmp_path):
    run("export", with_its_own_head, tmp_path / "theirs", "--to", "dfloat11")
    config = hf_sparse.SparseConfig(embeddings=True)
    model = hf_sparse.load(tmp_path / "theirs", quantization_config=config)
    assert_same_bits(outputs(model), outputs(hf_sparse.load(with_its_own_head)))


def test_one_file_of_a_model_has_no_class(dense, run, fails, tmp_path):
    command = ["compress", dense / "model.safetensors", tmp_path / "out"]
    assert "needs the model's class" in fails(*command, "--prune", "0.5")
    assert "names a class" in fails(*command, "--targets", "Linear")
    assert "Give its folder" in fails("generate", dense / "model.safetensors", "w3")
    assert "16 of 16" in run(*command).out


@pytest.mark.parametrize("as_before", [False, True])
def test_a_dense_model_with_a_compressed_part(as_before, checkpoint, run, tmp_path):
    """Earlier releases left such a model to Transformers' own method, which writes no table."""
    source = shutil.copytree(checkpoint("gemma3"), tmp_path / "source")
    model = hf_sparse.load(source)
    model.model.language_model.save_pretrained(tmp_path / "part")
    part = load_compressed(tmp_path / "part", type(model.model.language_model))
    model.model.language_model, model.config.text_config = part, part.config
    model.tie_weights()
    save = type(model).save_pretrained
    (inspect.unwrap(save) if as_before else save)(model, tmp_path / "whole")
    assert ("checksums" in run("verify", tmp_path / "whole").out) != as_before
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "whole")), outputs(model))
    run("verify", tmp_path / "whole", "--against", source)
