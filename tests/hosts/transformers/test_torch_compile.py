import pytest
import torch
import transformers as tf

from tests.support.models import formats, load_compressed, model_class, outputs
from tests.support.tensors import assert_same_bits


@pytest.mark.filterwarnings("ignore:.*run exact")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("tied_llama", {"embeddings": True}),
        ("tied_llama", {"embeddings": True, "matmul": "fused"}),
        ("gpt2", {"prune": 0.5}),
        ("gpt_oss", {"loading": {"experts_implementation": "batched_mm"}}),
    ],
    ids=str,
)
@torch.no_grad()
def test_one_graph_with_a_static_cache(architecture, settings, checkpoint):
    torch.compiler.reset()
    model, graphs = load_compressed(checkpoint(architecture), **settings), []
    assert model.hf_quantizer.is_compileable

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def steps(forward):
        cache = tf.StaticCache(model.config, 16)
        model(torch.tensor([[3, 4, 5]]), past_key_values=cache)
        return torch.cat(
            [forward(torch.tensor([[t]]), past_key_values=cache).logits for t in (6, 7)]
        )

    assert_same_bits(
        steps(torch.compile(model.forward, fullgraph=True, backend=backend)), steps(model)
    )
    is_fused, tied = "matmul" in settings, "embeddings" in settings
    assert graphs[0].count("torch.ops.hf_sparse.") == len(formats(model)) + tied
    assert ("hf_sparse.multiply" in graphs[0]) == is_fused != ("hf_sparse.decode" in graphs[0])


@pytest.mark.parametrize("architecture", ["t5", "mamba"])
@torch.no_grad()
def test_one_graph_for_a_model_that_reads_its_weights(architecture, checkpoint):
    torch.compiler.reset()
    model = load_compressed(checkpoint(architecture), model_class(architecture), embeddings=True)
    expected = outputs(model)
    model.config.use_cache = False
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    found = outputs(model)
    assert type(found) is torch.Tensor
    assert_same_bits(found, expected)
