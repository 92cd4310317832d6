"""Fixtures for the tests of the command."""

import shutil

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from hf_sparse.cli.main import main

TEMPLATE = "w3 {{ messages[0].content }} w4"
TOKENS = torch.randint(3, 96, (600,), generator=torch.Generator().manual_seed(3))


def words(tokens):
    return " ".join(f"w{token}" for token in tokens.tolist())


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(words(TOKENS))
    return tmp_path / "text.txt"


def word_tokenizer():
    """The word "w7" is token 7."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = {"default": TEMPLATE, "tools": "w9"}
    return tokenizer


@pytest.fixture
def run(capsys):
    def run_command(*args, status=0):
        capsys.readouterr()
        try:
            found = main([str(arg) for arg in args])
        except SystemExit as exit:
            found = exit.code
        captured = capsys.readouterr()
        assert found == status, captured.err
        return captured

    return run_command


@pytest.fixture
def fails(run):
    def error_line(*args, status=1):
        errors = run(*args, status=status).err
        assert "Traceback" not in errors and errors.splitlines()[-1].startswith("hf-sparse: error:")
        return errors.splitlines()[-1]

    return error_line


@pytest.fixture
def dense(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "modèle dense")
    word_tokenizer().save_pretrained(folder)
    tf.GenerationConfig(repetition_penalty=1.5, pad_token_id=0).save_pretrained(folder)
    (folder / "LICENSE").write_text("terms")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder
