"""Pruning a mixture: its experts are pruned on their own tokens, and its routers are left alone."""

import copy
import json

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import SparseConfig, SparseWarning, compress_model, first_violation, prune
from hf_sparse.model.mixtures import routers
from hf_sparse.patterns import parse_sparsity
from hf_sparse.pruning.magnitude import prune_by_magnitude
from hf_sparse.pruning.methods import METHODS
from hf_sparse.pruning.sparsegpt import prune_by_sparsegpt
from tests.support.commands import word_tokenizer
from tests.support.mixtures import MIXTURES, build_mixture, windows, zeros_in
from tests.support.tensors import assert_same_bits

EXPERTS = "model.layers.0.mlp.experts"
# These are the ends of the names of the experts' weights that have their inputs before outputs.
TRANSPOSED = {"gpt_oss": ("_proj",), "llama4": ("_proj",), "dbrx": ("w2",)}
ROUTERS = {
    "mixtral": ["mlp.gate"],
    "qwen2_moe": ["mlp.gate", "mlp.shared_expert_gate"],
    "qwen3_moe": ["mlp.gate"],
    "hunyuan": ["mlp.gate.wg"],
    "gpt_oss": ["mlp.router"],
    "llama4": ["feed_forward.router"],
    "jetmoe": ["self_attention.experts.router.layer", "mlp.router.layer"],
    "dbrx": ["ffn.router.layer"],
    "switch": ["mlp.router.classifier"],
}


def assert_pruned_but_for_routers(model, dense, name):
    """Every matrix in a block is 2:4 along its inputs, and nothing else has changed."""
    found, kept = model.state_dict(), []
    for key, before in dense.state_dict().items():
        is_matrix = ".0." in key and before.dim() > 1 and "bias" not in key
        is_router = key.removesuffix(".weight").endswith(tuple(ROUTERS[name]))
        kept += [key] * is_router
        if is_router or not is_matrix:
            assert_same_bits(found[key], before)
            continue
        stack = found[key].view(-1, 32, 32) if name == "dbrx" else found[key]
        stack = stack.mT if key.endswith(TRANSPOSED.get(name, ())) else stack
        assert first_violation(stack.flatten(0, -2), "2:4") is None, key
        assert zeros_in(stack) == 0.5
    assert len(kept) == len(ROUTERS[name])


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_prunes_the_experts_and_no_router(method, name):
    model = build_mixture(name)
    result = prune(model, method, "2:4", windows(), progress=False)
    assert_pruned_but_for_routers(model, build_mixture(name), name)
    assert list(result.skipped.values()).count("router") == len(ROUTERS[name])
    assert not result.notes or name == "switch"


@pytest.mark.parametrize("name", MIXTURES)
def test_so_does_the_config(name):
    model = compress_model(build_mixture(name, torch.bfloat16), SparseConfig("2:4", prune="2:4"))
    assert_pruned_but_for_routers(model.dequantize(), build_mixture(name, torch.bfloat16), name)


@pytest.mark.parametrize("name", ["hunyuan", "llama4"])
def test_so_do_a_load_and_both_commands(name, run, tmp_path):
    dense = build_mixture(name, torch.bfloat16)
    dense.save_pretrained(tmp_path / "dense")
    dense = hf_sparse.load(tmp_path / "dense")
    run("compress", tmp_path / "dense", tmp_path / "a", "--prune", "2:4")
    run("prune", tmp_path / "dense", tmp_path / "b", "--method", "magnitude", "--sparsity", "2:4")
    loaded = hf_sparse.load(tmp_path / "dense", quantization_config=SparseConfig(prune="2:4"))
    for model in (loaded, hf_sparse.load(tmp_path / "a"), hf_sparse.load(tmp_path / "b")):
        assert_pruned_but_for_routers(model.dequantize(), dense, name)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_command_calibrates_experts(name, run, text, tmp_path):
    build_mixture(name, torch.bfloat16).save_pretrained(tmp_path / "dense")
    word_tokenizer().save_pretrained(tmp_path / "dense")
    flags = ["--method", "sparsegpt", "--sparsity", "2:4", "--format", "2:4", "--json"]
    flags += ["--calibration", text, "--samples", 1, "--length", 24]
    told = json.loads(run("prune", tmp_path / "dense", tmp_path / "out", *flags).out)["pruning"]
    assert "fewer than 16 tokens" in told["notes"][f"{EXPERTS}.down_proj"]
    expected = hf_sparse.load(tmp_path / "dense")
    tokens = word_tokenizer()(text.read_text(), return_tensors="pt")["input_ids"][:, :24]
    prune(expected, "sparsegpt", "2:4", [tokens], progress=False)
    found = hf_sparse.load(tmp_path / "out", dequantize=True).state_dict()
    for key, tensor in expected.state_dict().items():
        assert_same_bits(found[key], tensor)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_each_expert_is_pruned_on_its_own_tokens(method, name):
    model, seen, pattern = build_mixture(name), [], parse_sparsity("2:4")
    experts = model.get_submodule(EXPERTS)
    dense = copy.deepcopy(experts).requires_grad_(False)
    with torch.no_grad(), experts.register_forward_pre_hook(lambda _, args: seen.append(args[:2])):
        model(torch.cat(windows()))
    prune(model, method, pattern, windows(), targets=EXPERTS, progress=False)
    ((hidden, chosen),) = seen
    turned = (lambda matrix: matrix.T) if name == "gpt_oss" else (lambda matrix: matrix)
    for number in range(4):
        x = hidden[(chosen == number).any(-1)]
        bias = dense.gate_up_proj_bias[number] if name == "gpt_oss" else 0
        middle = dense._apply_gate(x @ turned(dense.gate_up_proj[number]).T + bias)
        for key, rows in {"gate_up_proj": x, "down_proj": middle}.items():
            weight, found = (turned(getattr(own, key)[number]) for own in (dense, experts))
            if method == "wanda":
                expected = weight * pattern.mask(weight.abs() * rows.norm(dim=0), by_row=True)
            else:
                expected = prune_by_sparsegpt(weight, rows.T @ rows, pattern)
            assert torch.isclose(found, expected, atol=1e-3).float().mean() > 0.99


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4", "switch"])
def test_refining_trains_the_experts(name):
    dense, tokens, errors = build_mixture(name).base_model, torch.cat(windows(8)), []
    for method in ("sparsegpt", "refine"):
        model = copy.deepcopy(dense)
        prune(model, method, "2:4", tokens, targets=r"re:.*\.experts\.", progress=False)
        errors.append((model(tokens)[0] - dense(tokens)[0]).norm())
    assert errors[1] < errors[0]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_an_expert_without_tokens_goes_by_magnitude_with_a_note(method):
    model = build_mixture("gpt_oss")
    model.model.layers[0].mlp.router.bias.data[2] = -100
    experts = model.get_submodule(EXPERTS)
    by_magnitude = [prune_by_magnitude(own.T, "2:4").T for own in experts.down_proj]
    result = prune(model, method, "2:4", windows(), progress=False)
    alike = [torch.equal(*pair) for pair in zip(experts.down_proj, by_magnitude, strict=True)]
    assert alike == [False, False, True, False]
    assert result.notes[f"{EXPERTS}.down_proj"].startswith("expert 2 of 4 got fewer than 16")
    assert "and 1 more, experts that got too few tokens were pruned by magnitude" in str(result)


@pytest.mark.parametrize("name", ["switch", "llama4"])
@pytest.mark.parametrize("method", METHODS[1:])
def test_two_tokens_are_too_few_for_any_expert(method, name):
    model = build_mixture(name)
    result = prune(model, method, "2:4", windows(1, 2), progress=False)
    assert list(result.notes) == [layer for layer in result.pruned if ".experts." in layer]
    assert_pruned_but_for_routers(model, build_mixture(name), name)


def test_experts_of_an_unknown_class_are_reported():
    model = build_mixture("llama4")
    experts = model.model.layers[0].feed_forward.experts
    experts.__class__ = type("OwnExperts", (type(experts),), {})
    with pytest.warns(SparseWarning, match="2 layers were not pruned.*how its class holds"):
        prune(model, "wanda", "2:4", windows(1), progress=False)
    assert zeros_in(experts.down_proj) == 0


@pytest.mark.parametrize(("name", "router"), [("hunyuan", "mlp.gate.wg"), ("mixtral", "mlp.gate")])
@pytest.mark.parametrize(
    ("targets", "zeros"), [("model.layers.0.{}", 0.5), ("re:.*{}$", 0.5), ("re:.*mlp", 0)]
)
def test_a_router_is_pruned_if_it_is_named(targets, zeros, name, router):
    targets, sizes = ["Linear", targets.format(router)], {"hidden_size": 256}
    calibrated, compressed = (build_mixture(name, torch.bfloat16, **sizes) for _ in range(2))
    prune(calibrated, "wanda", 0.5, windows(1), targets=targets, progress=False)
    compress_model(compressed, SparseConfig(targets=targets, prune=0.5))
    for model in (calibrated, compressed):
        assert zeros_in(model.get_submodule(f"model.layers.0.{router}").weight) == zeros


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("afmoe", {"num_hidden_layers": 2, "num_dense_layers": 1}, {"gate"}),
        ("phimoe", {"num_hidden_layers": 1}, {"router"}),
        ("doge", {"num_hidden_layers": 1, "is_moe": True}, {"router_gate"}),
        ("zaya", {"num_hidden_layers": 1}, {"down_proj", "fc1", "fc2", "out_proj"}),
        ("qwen3_next", {"num_hidden_layers": 1}, {"shared_expert_gate"}),
        ("longcat_flash", {"num_layers": 1}, {"classifier"}),
        # Each of these has a layer that is called a gate, and is no router.
        ("minimax", {"num_hidden_layers": 2}, set()),
        ("kimi_linear", {"num_hidden_layers": 2}, set()),
        ("gemma4_text", {"num_hidden_layers": 1}, set()),
    ],
)
def test_the_linear_layers_that_route(model_type, fields, expected):
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(model_type, **fields))
    linear = {own for own in routers(model) if isinstance(own, torch.nn.Linear)}
    assert {n.rpartition(".")[2] for n, own in model.named_modules() if own in linear} == expected
