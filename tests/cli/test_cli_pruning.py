"""`hf-sparse prune` and `hf-sparse eval`, and the text that they read."""

import json
import shutil

import pytest
import torch
from tokenizers import processors

import hf_sparse
from hf_sparse.cli.corpus import read_windows
from hf_sparse.model import prune as pruning
from hf_sparse.pruning.methods import METHODS
from tests.support.commands import TOKENS, word_tokenizer, words
from tests.support.models import QUERY, formats, model_class, outputs
from tests.support.tensors import assert_same_bits

WINDOWS = ["--samples", 3, "--length", 16]
WANDA = ["--method", "wanda", "--sparsity", "2:4", *WINDOWS]


@pytest.mark.parametrize("method", METHODS[1:])
def test_prune_saves_what_the_function_gives_compressed(method, dense, text, run, tmp_path):
    flags = ["--method", method, "--sparsity", "50%", "--calibration", text, "--device", "cpu"]
    told = run("prune", dense, tmp_path / "out", *flags, *WINDOWS)
    assert "Pruning: 100%" in told.err and "Pruned 14 layers" in told.out and "lossy" in told.out
    expected, model = hf_sparse.load(dense), hf_sparse.load(tmp_path / "out")
    hf_sparse.prune(expected, method, 0.5, TOKENS[:48].view(3, 16))
    assert_same_bits(outputs(model), outputs(expected))
    assert set(formats(model).values()) == {"bitmask+huffman"}
    assert model.config.quantization_config.prune == 0.5
    assert model.generation_config.repetition_penalty == 1.5
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.filterwarnings("ignore:.*layers were not pruned")
@pytest.mark.parametrize(
    "architecture", ["tied_llama", "odd_llama", "gpt2", "bert", "t5", "nomic_bert", "mixtral"]
)
def test_prune_with_a_format_that_only_pruned_layers_fit(architecture, checkpoint, run, tmp_path):
    flags = ["--method", "magnitude", "--sparsity", "2:4", "--format", "2:4", "--json"]
    flags += ["--embeddings"]
    result = json.loads(run("prune", checkpoint(architecture), tmp_path / "out", *flags).out)
    expected = model_class(architecture).from_pretrained(checkpoint(architecture))
    names = hf_sparse.prune(expected, "magnitude", "2:4").pruned
    model = hf_sparse.load(tmp_path / "out")
    assert_same_bits(outputs(model), outputs(expected))
    assert any(
        model.get_submodule(n) is model.get_input_embeddings()
        for n in formats(model)
        if "expert" not in n
    )
    assert list(names) == result["pruning"]["pruned"]
    assert {name for name, format in formats(model).items() if format == "2:4"} == set(names)


def test_an_encoder_decoder_is_calibrated_on_both_sides(checkpoint, text, run, tmp_path):
    source = shutil.copytree(checkpoint("t5", torch.float32), tmp_path / "t5")
    word_tokenizer().save_pretrained(source)
    assert "Pruned 16" in run("prune", source, tmp_path / "out", *WANDA, "--calibration", text).out


def test_prune_fails_before_the_long_part(dense, text, fails, tmp_path, monkeypatch):
    monkeypatch.delattr("hf_sparse.model.prune.prune")
    prune = ["prune", dense, tmp_path / "out"]
    assert "--method" in fails(*prune)
    assert "Pass --calibration" in fails(*prune, *WANDA)
    assert "Did you mean 'sparsegpt'" in fails(*prune, "--method", "sparse-gpt", status=2)
    assert "is not a file" in fails(*prune, *WANDA, "--calibration", tmp_path / "none")
    prune += [*WANDA, "--calibration", text]
    assert "--length 2048 or less" in fails(*prune, "--length", 9999)
    assert "--sparsity 2:4" in fails(*prune, "--sparsity", "4:8", "--format", "2:4")
    assert "--dtype bfloat16" in fails(*prune, "--dtype", "float32", "--format", "fixed12")
    assert "not a multiple of 7" in fails(*prune, "--sparsity", "1:7")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("always::hf_sparse.SparseWarning")
def test_too_little_text_is_a_warning(dense, text, run, tmp_path):
    told = run("prune", dense, tmp_path / "out", *WANDA, "--calibration", text, "--samples", 99).err
    assert "only 592 of the 99 x 16 tokens" in told


def test_eval_beside_a_baseline(dense, text, run, tmp_path):
    run("compress", dense, tmp_path / "out", "--prune", "0.8", "--ignore", QUERY)
    command = ["eval", tmp_path / "out", "--text", text, "--baseline", dense, "--device", "cpu"]
    result, tokens = json.loads(run(*command, *WINDOWS, "--json").out), TOKENS[:48].view(3, 16)
    for key, folder in (("perplexity", tmp_path / "out"), ("baseline_perplexity", dense)):
        loss = hf_sparse.load(folder, dtype=torch.float32)(tokens, labels=tokens).loss
        assert result[key] == pytest.approx(loss.exp().item(), rel=1e-5)
    shown = run(*command, *WINDOWS).out
    assert f"{result['perplexity']:.2f}" in shown and "3 windows of 16 tokens" in shown
    assert json.loads(run(*command, "--length", 100, "--json").out)["windows"] == 6


def test_eval_refuses_a_baseline_with_other_tokens(dense, text, fails, tmp_path):
    other, tokenizer = shutil.copytree(dense, tmp_path / "other"), word_tokenizer()
    tokenizer.add_tokens(words(TOKENS[:2]))
    tokenizer.save_pretrained(other)
    assert "cannot be compared" in fails("eval", dense, "--text", text, "--baseline", other)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "w3 w5\r\nw6 w4 w7 w8 w9"),
        ("a.JSONL", '{"text": "w3 w5"}\r\n\r\n"w6 w4 w7"\r\n{"id": 1, "Text": "w8"}'),
        ("a", '\n{"messages": [{"role": "user", "content": "w5 w6"}]}\n{"text": "w7 w8"}\n'),
    ],
)
def test_text_and_json_lines_give_the_same_windows(name, content, encoding, tmp_path):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_windows(tmp_path / name, word_tokenizer(), 3, 9).tolist() == [[3, 5, 6], [4, 7, 8]]


def test_each_window_has_the_tokenizers_special_tokens(text):
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("w2", 2), ("w1", 1))
    expected = [[1, *window, 2] for window in TOKENS[:6].view(2, 3).tolist()]
    assert read_windows(text, tokenizer, 5, 2).tolist() == expected


def test_a_long_file_is_read_only_as_far_as_needed(tmp_path):
    lines = [json.dumps({"text": f"w{i % 96}{' ' * 40}"}) for i in range(500)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "not JSON"]))
    windows = read_windows(tmp_path / "a.jsonl", word_tokenizer(), 8, 2)
    assert windows.flatten().tolist() == list(range(16))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "has no text"),
        ("a.txt", b"caf\xe9 w3", "not UTF-8"),
        ("a.jsonl", b'{"text": "w3"}\n{text: w4}', 'line 2 is not JSON.*"text"'),
        ("a.jsonl", b'{"body": "w3"}', 'line 1 has no text.*"text"'),
    ],
)
def test_bad_text(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_windows(tmp_path / name, word_tokenizer(), 8, 2)


def test_prune_takes_what_it_did_not_prune_from_the_files(dense, run, tmp_path, monkeypatch):
    def faulty(model, *args, prune=pruning.prune, **kwargs):
        model.model.norm.weight.data += 1
        return prune(model, *args, **kwargs)

    monkeypatch.setattr(pruning, "prune", faulty)
    run("prune", dense, tmp_path / "out", "--method", "magnitude", "--sparsity", "0.5")
    assert_same_bits(*(hf_sparse.load(f).model.norm.weight for f in (tmp_path / "out", dense)))
