"""`--config`, and the recipes in configs/."""

import pytest

import hf_sparse
from hf_sparse.cli.arguments import parser
from hf_sparse.cli.recipes import Recipe, recipe_for
from tests.support.models import ROOT, formats, outputs
from tests.support.tensors import assert_same_bits

READY = {
    "lossless-smallest": ("compress", "huffman", None),
    "lossless-fastest": ("compress", "fixed12", None),
    "wanda-half": ("prune", "bitmask+huffman", 0.5),
    "2-4": ("prune", "2:4+huffman", "2:4"),
}


@pytest.fixture
def read(tmp_path):
    def recipe(content, *flags, command="prune", encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(content.encode(encoding))
        arguments = [command, "a", "b", "--config", str(tmp_path / "r.yaml"), *flags]
        return recipe_for(parser().parse_args(arguments))

    return recipe


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_ready_recipes(path, dense, text, run, tmp_path):
    command, format, sparsity = READY[path.stem]
    flags = ["--calibration", text, "--length", 8] if sparsity else []
    run(command, dense, tmp_path / "out", "--config", path, *flags)
    model = hf_sparse.load(tmp_path / "out")
    assert list(formats(model).values()) == [format] * (16 if "smallest" in path.stem else 14)
    assert model.config.quantization_config.prune == sparsity
    if not sparsity:
        assert_same_bits(outputs(model), outputs(hf_sparse.load(dense)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2:4", "2:4"),
        ("'4:8'", "4:8"),
        ("50%", 0.5),
        ("0.5", 0.5),
        (".5", 0.5),
        ("8X8:50%", "8x8:0.5"),
    ],
)
def test_spellings(written, meant, encoding, read):
    content = f"Method: WANDA\r\nsparsity: {written}  # why\r\nFORMAT: 2:4\r\nignore:\r\n"
    assert read(content, encoding=encoding) == Recipe("2:4", method="wanda", sparsity=meant)


def test_every_key_and_flags_that_override_them(read, tmp_path):
    content = """
    format: 2:4+Huffman
    targets: [Linear, re:.*MLP]
    ignore: model.layers.0.mlp.up_proj
    overrides:
      re:.*q_proj: 2:4
      re:.*attn: bitmask
    embeddings: Yes
    dtype: BFloat16
    method: refine
    sparsity: 2:4
    calibration: data/text.txt
    samples: 010
    length: 64
    """
    expected = {
        "format": "2:4+huffman",
        "targets": ["Linear", "re:.*MLP"],
        "ignore": ["model.layers.0.mlp.up_proj"],
        "overrides": {"re:.*q_proj": "2:4", "re:.*attn": "bitmask"},
        "embeddings": True,
        "dtype": "bfloat16",
        "method": "refine",
        "sparsity": "2:4",
        "calibration": tmp_path / "data/text.txt",
        "samples": 10,
        "length": 64,
    }
    assert read(content) == Recipe(**expected)
    flags = ["--format", "auto", "--sparsity", "0", "--ignore", "x", "--override", "y=huffman"]
    changed = {"format": "auto", "sparsity": 0, "ignore": ["x"], "overrides": {"y": "huffman"}}
    assert read(content, *flags) == Recipe(**expected | changed)
    assert read(content, "--no-embeddings").embeddings is False
    by_magnitude = expected | {"method": "magnitude", "sparsity": 0.25}
    assert read(content, "--prune", "25%", command="compress") == Recipe(**by_magnitude)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("method: wanda\nsparsty: 0.5", "line 2: .*'sparsty'. Did you mean 'sparsity'"),
        ("format: hufman", "Did you mean 'huffman'"),
        ("format: 2-4", "Did you mean '2:4'"),
        ("method: sparse_gpt", "Did you mean 'sparsegpt'"),
        ("dtype: bf16", "Did you mean 'bfloat16'"),
        ("overrides: {a: bitmsk}", "Did you mean 'bitmask'"),
        ("overrides: [a]", "PATTERN: FORMAT"),
        ("overrides: {a: auto, a: auto}", "twice"),
        ("sparsity: 50", '"50%"'),
        ("samples: 1.5", "whole number"),
        ("format: auto\nFormat: huffman", "line 2: format is set twice"),
        ("format: [auto]", "single value"),
        ("prune: 0.5\nmethod: wanda", "prune is short for"),
        ("format: auto\n\tignore: x", "line 2 is not YAML.*indent with spaces"),
        ("format:huffman", "no settings"),
        ("", "no settings"),
    ],
)
def test_mistakes(content, message, read):
    with pytest.raises(ValueError, match=f"r.yaml.*{message}"):
        read(content)


def test_compress_prunes_by_magnitude_only(dense, run, fails, tmp_path):
    command = ["compress", dense, tmp_path / "out", "--config"]
    assert "is for `hf-sparse prune`" in fails(*command, ROOT / "configs/wanda-half.yaml")
    (tmp_path / "r.yaml").write_text("prune: 2:4\nformat: 2:4")
    assert "lossy" in run(*command, tmp_path / "r.yaml").out
    assert set(formats(hf_sparse.load(tmp_path / "out")).values()) == {"2:4"}
