"""Which weights are pruned, along which axis, and that nothing else changes."""

import itertools

import numpy as np
import pytest

pytest.importorskip("onnx")

from hf_sparse import CheckpointError, SparseWarning
from hf_sparse.onnx import check, prune
from tests.support.onnx_models import (
    BFLOAT16,
    TensorProto,
    assert_same,
    evaluate,
    function,
    graph,
    helper,
    linear,
    model,
    node,
    numpy_helper,
    onnx,
    random,
    save,
    stored,
    tensor,
    two_four,
)

W = random(8, 8)
SCALE = np.array(0.05, np.float32)
PRODUCT = node("MatMul", "x v", "y")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "dense.onnx"


@pytest.fixture
def result(tmp_path):
    return tmp_path / "sparse.onnx"


@pytest.fixture
def prunes(source, result):
    """`build(weight)` must become `build(pruned weight)`, in every byte."""

    def assert_pruned(build, weight, axis):
        assert not check(save(build(weight), source)).ok
        (report,) = prune(source, result).weights
        assert (report.status, report.axis) == ("pruned", axis)
        assert result.read_bytes() == build(two_four(weight, axis)).SerializeToString()
        assert [weight.status for weight in check(result).weights] == ["2:4"]

    return assert_pruned


@pytest.fixture
def skips(source, result):
    def assert_skipped(proto, reason, skip=()):
        with pytest.warns(SparseWarning, match="no eligible weight"):
            pruned = prune(save(proto, source), result, skip=skip)
            checked = check(source, skip=skip)
        assert pruned == checked and checked.ok
        (report,) = pruned.weights
        assert (report.name, report.status) == ("w", "skipped") and reason in report.reason
        assert result.read_bytes() == source.read_bytes()

    return assert_skipped


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16], ids=str)
def test_each_type_is_pruned_by_magnitude_in_its_own_field(prunes, dtype, raw):
    prunes(lambda w: linear(tensor("w", w, raw)), random(64, 7, dtype=dtype), 0)


def test_bf16_keeps_the_largest_wherever_they_are(source, result):
    weight = np.array(list(itertools.permutations([1, -2, 3, -4]))).T.astype(BFLOAT16)
    prune(save(linear(weight), source), result)
    expected = np.where(np.abs(weight.astype(np.float32)) > 2, weight.astype(np.float32), 0)
    assert_same(stored(result)["w"], expected.astype(BFLOAT16))


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16], ids=str)
def test_negative_zero_is_zero(source, result, dtype, raw):
    save(linear(tensor("w", np.array([[-0.0], [1], [-0.0], [2]]).astype(dtype), raw)), source)
    assert check(source).ok
    assert prune(source, result).weights[0].status == "2:4"
    assert result.read_bytes() == source.read_bytes()


def test_the_earlier_weight_wins_a_tie(source, result):
    prune(save(linear(np.array([1, -1, 1, -1, 2, 3, -2, 2], np.float32)), source), result)
    assert stored(result)["w"].tolist() == [1, -1, 0, 0, 2, 3, 0, 0]


@pytest.mark.parametrize("raw", [True, False])
def test_nan_infinity_and_subnormals_keep_their_bits(source, result, raw):
    one, signalling_nan, minus_infinity = 0x3F800000, 0x7FA00001, 0xFF800000

    def build(*bits):
        weight = tensor("w", np.array(bits, np.uint32).view(np.float32))
        if not raw:
            data = weight.raw_data
            weight.ClearField("raw_data")
            weight.MergeFromString(b"\x22\x20" + data)  # float_data, 32 bytes.
        return linear(weight)

    prune(save(build(one, signalling_nan, one, minus_infinity, 1, 3, 2, 4), source), result)
    expected = build(0, signalling_nan, 0, minus_infinity, 0, 3, 0, 4)
    assert result.read_bytes() == expected.SerializeToString()


@pytest.mark.parametrize(
    ("inputs", "shape", "axis"),
    [
        ("x w", (8, 12), 0),
        ("w x", (8, 12), 1),
        ("x w", (4, 8, 12), 1),
        ("w x", (4, 8, 12), 2),
        ("x w", (2, 3, 8, 5), 2),
        ("x w", (8,), 0),
        ("w x", (8,), 0),
    ],
)
def test_matmul_on_either_side_and_batched(prunes, inputs, shape, axis):
    prunes(lambda w: model([node("MatMul", inputs, "y")], w=w), random(*shape), axis)


@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("inputs", ["w x c", "x w c"])
def test_gemm(prunes, result, inputs, trans_a, trans_b):
    gemm = node("Gemm", inputs, "y", transA=trans_a, transB=trans_b)
    on_left = inputs[0] == "w"
    axis = 1 - trans_a if on_left else trans_b
    prunes(lambda w: model([gemm], w=w, c=np.zeros(8, np.float32)), W, axis)
    # Times the identity, onnxruntime shows the weight as the product sees it.
    seen = evaluate(result, x=np.eye(8, dtype=np.float32))
    assert (np.count_nonzero((seen if on_left else seen.T).reshape(-1, 4), axis=1) == 2).all()


@pytest.mark.parametrize(
    ("shape", "group"), [((4, 8, 4, 4), 1), ((6, 4, 3), 2), ((2, 4, 1, 2, 3), 1)]
)
def test_conv_along_its_input_channels(prunes, shape, group):
    conv = node("Conv", "x w b", "y", group=group)
    prunes(lambda w: model([conv], w=w, b=random(shape[0])), random(*shape), 1)


@pytest.mark.parametrize("perm", [None, *itertools.permutations(range(3))])
def test_transpose(prunes, result, perm):
    transpose = node("Transpose", "w", "v", perm=perm)
    prunes(lambda w: model([transpose, PRODUCT], w=w), random(8, 8, 8), perm[1] if perm else 1)
    seen = evaluate(result, x=np.eye(8, dtype=np.float32))
    assert (np.count_nonzero(seen.reshape(8, 2, 4, 8), axis=2) == 2).all()


CHAINS = {
    "cast": ([node("Cast", "w", "v", to=TensorProto.FLOAT16)], 0),
    "cast like": ([node("CastLike", "w x", "v")], 0),
    "identity": ([node("Identity", "w", "v")], 0),
    "no perm": ([node("Transpose", "w", "v")], 1),
    "shape read": ([node("Shape", "w", "size"), node("Identity", "w", "v")], 0),
    "qdq": ([node("QuantizeLinear", "w s z", "q"), node("DequantizeLinear", "q s z", "v")], 0),
    "fp8": (
        [
            node("TRT_FP8QuantizeLinear", "w s", "q", domain="trt"),
            node("TRT_FP8DequantizeLinear", "q s", "d", domain="trt"),
            node("Cast", "d", "c", to=TensorProto.FLOAT16),
            node("Transpose", "c", "v", perm=[1, 0]),
        ],
        1,
    ),
}


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("chain", CHAINS)
def test_weights_behind_other_nodes(prunes, chain, is_sorted):
    nodes, axis = CHAINS[chain]
    nodes = [*nodes, PRODUCT][:: 1 if is_sorted else -1]
    prunes(lambda w: model(nodes, w=w, s=SCALE, z=np.array(128, np.uint8)), W, axis)


def test_two_transposes_compose_in_order(prunes):
    first, second = [1, 2, 0], [1, 0, 2]
    nodes = [node("Transpose", "w", "t", perm=first), node("Transpose", "t", "v", perm=second)]
    weight = random(4, 8, 12)
    width = weight.transpose(first).transpose(second).shape[-2]
    prunes(lambda w: model([*nodes, PRODUCT], w=w), weight, weight.shape.index(width))


@pytest.mark.parametrize("axis", [0, 1])
def test_per_axis_quantization_keeps_the_zeros(prunes, result, axis):
    nodes = [
        node("QuantizeLinear", "w s z", "q", axis=axis),
        node("DequantizeLinear", "q s same", "v", axis=axis - 2),
        PRODUCT,
    ]
    scales, points = np.linspace(0.03, 0.05, 8, dtype=np.float32), np.arange(8, dtype=np.int8)
    prunes(lambda w: model(nodes, w=w, s=scales, z=points, same=points), W, 0)
    seen = evaluate(result, x=np.eye(8, dtype=np.float32))
    assert np.array_equal(seen != 0, two_four(W, 0) != 0)


@pytest.mark.parametrize(
    "after", [node("DequantizeLinear", "q s", "v"), node("Cast", "q", "v", to=TensorProto.FLOAT)]
)
def test_a_zero_point_that_is_not_undone(skips, after):
    nodes = [node("QuantizeLinear", "w s z", "q"), after, PRODUCT]
    skips(model(nodes, w=W, s=SCALE, z=np.array(3, np.int8)), "a zero point shifts its zeros")


@pytest.mark.parametrize("raw", [True, False])
def test_constant_node(prunes, raw):
    prunes(lambda w: model([node("Constant", "", "v", value=tensor("", w, raw)), PRODUCT]), W, 0)


def test_an_initializer_that_is_also_an_input(prunes):
    prunes(lambda w: model([node("MatMul", "x w", "y")], inputs="x w", w=w), W, 0)


def test_both_operands_constant(source, result):
    prune(save(model([node("MatMul", "a b", "y")], inputs="", a=W, b=W), source), result)
    assert_same(stored(result)["a"], two_four(W, 1))
    assert_same(stored(result)["b"], two_four(W, 0))


def test_shared_along_one_axis(prunes):
    nodes = [node("MatMul", "x w", "h"), node("Transpose", "w", "v"), node("MatMul", "v h", "y")]
    prunes(lambda w: model(nodes, w=w), W, 0)


def test_shared_along_different_axes(skips):
    nodes = [node("MatMul", "x w", "h", name="up"), node("Gemm", "h w", "y", name="down", transB=1)]
    skips(model(nodes, w=W), "axis 0 in MatMul 'up' and axis 1 in Gemm 'down'")


def branch(then, otherwise=None):
    otherwise = otherwise or graph([node("Identity", "x", "e")], "", "e")
    return node("If", "c", "y", name="choice", then_branch=then, else_branch=otherwise)


def test_a_branch_with_its_own_weight(prunes):
    prunes(lambda w: model([branch(graph([node("MatMul", "x w", "t")], "", "t", w=w))]), W, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_an_outer_weight_in_a_nested_subgraph(prunes, order):
    body = graph([branch(graph([node("MatMul", "h v", "t")], "", "t"))], "i c h", "c y")
    nodes = [node("Transpose", "w", "v"), node("Loop", "n go x", "out", body=body)][::order]
    prunes(lambda w: model(nodes, "n go x", "out", w=w), W, 1)


def test_a_loops_input_hides_an_outer_weight(prunes):
    body = graph([node("MatMul", "w x", "next")], "i c w", "c next")
    nodes = [node("Loop", "n go x", "h", body=body), node("MatMul", "h w", "y")]
    prunes(lambda w: model(nodes, "n go x", w=w), W, 0)


def test_two_branches_with_the_same_name_for_their_weights(source, result):
    def build(left, right):
        then = graph([node("MatMul", "w x", "t")], "", "t", w=left)
        return model([branch(then, graph([node("MatMul", "x w", "e")], "", "e", w=right))])

    prune(save(build(W, W), source), result)
    assert result.read_bytes() == build(two_four(W, 1), two_four(W, 0)).SerializeToString()


def dense_function():
    gemm = node("Gemm", "a b", "c")
    gemm.attribute.add(name="transB", ref_attr_name="flip", type=onnx.AttributeProto.INT)
    default = helper.make_attribute("flip", 1)
    return function("Dense", "a b", "c", [gemm], attribute_protos=[default])


@pytest.mark.parametrize(("flip", "axis"), [(None, 1), (0, 0), (1, 1)])
def test_a_weight_passed_to_a_function(prunes, flip, axis):
    call = node("Dense", "x w", "y", domain="local", flip=flip)
    prunes(lambda w: model([call], functions=[dense_function()], w=w), W, axis)


def test_a_constant_in_a_function_that_is_called_twice(prunes):
    def build(weight):
        body = [node("Constant", "", "v", value=tensor("", weight)), PRODUCT]
        calls = [node("Layer", "x", "h", domain="local"), node("Layer", "h", "y", domain="local")]
        return model(calls, functions=[function("Layer", "x", "y", body)])

    prunes(build, W, 0)


def test_a_weight_returned_by_a_function(prunes):
    flip = function("Flip", "a", "b", [node("Transpose", "a", "b")])
    nodes = [node("Flip", "w", "v", domain="local"), PRODUCT]
    prunes(lambda w: model(nodes, functions=[flip], w=w), W, 1)


def test_opsets_metadata_and_unknown_fields_survive(prunes):
    def build(weight):
        proto = linear(weight)
        proto.opset_import.add(domain="trt", version=1)
        proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "about"
        proto.functions.append(dense_function())
        proto.graph.quantization_annotation.add(tensor_name="w")
        for part in (proto, proto.graph, proto.graph.node[0], proto.graph.initializer[0]):
            part.metadata_props.add(key="licence", value="terms")
            part.MergeFromString(b"\xf8\x3e\x01")  # Field 1007, as from a later version.
        return proto

    prunes(lambda w: build(tensor("w", w, raw=False)), W, 0)


DIRECT = node("MatMul", "x w", "y")
TIED = [node("Gather", "w x", "h", name="embed"), node("Transpose", "w", "v"), PRODUCT]
SKIPPED = {
    "reduction width, 6, is not a multiple of 4": linear(random(6, 8)),
    "reduction width, 1,": model([node("Conv", "x w", "y", group=8)], w=random(8, 1, 4, 4)),
    "it is empty": linear(random(0, 8)),
    "it is float64": linear(random(8, 8, dtype=np.float64)),
    "it is uint8": model(
        [node("DequantizeLinear", "w s z", "v"), PRODUCT],
        w=np.full((8, 8), 9, np.uint8),
        s=SCALE,
        z=np.array(128, np.uint8),
    ),
    "also change Gather 'embed'": model(TIED, w=W),
    "also change Gather 'late'": model(
        [node("Gather", "v x", "h", name="late"), DIRECT, node("Identity", "w", "v")], w=W
    ),
    "also change Gemm 'y'": model([node("Gemm", "x w w", "y")], w=W),
    "also change Relu 't'": model(
        [node("MatMul", "x w", "h"), branch(graph([node("Relu", "w", "t")], "", "t"))], w=W
    ),
    "also change MatMul 'h'": model([DIRECT, node("MatMul", "x w", "h", domain="local")], w=W),
    "graph output 'w'": model([DIRECT], outputs="y w", w=W),
    "behind Reshape": model([node("Reshape", "w to", "v"), PRODUCT], w=W, to=np.array([16, 4])),
    "behind Mul": model([node("Mul", "s w", "v"), PRODUCT], w=W, s=SCALE),
    "ConvTranspose 'y' is not": model([node("ConvTranspose", "x w", "y")], w=random(4, 4, 3)),
    "stored as value_floats": model([node("Constant", "", "w", value_floats=[1.0] * 4), DIRECT]),
    "result of If": model(
        [branch(graph([node("Identity", "w", "t")], "", "t")), node("MatMul", "x y", "z")],
        outputs="z",
        w=W,
    ),
    "result of Scan": model(
        [node("Scan", "x w", "z", body=graph([PRODUCT], "x v"), num_scan_inputs=1)],
        outputs="z",
        w=random(4, 8, 8),
    ),
}


@pytest.mark.parametrize("reason", SKIPPED)
def test_skipped_with_a_reason(skips, reason):
    skips(SKIPPED[reason], reason)


ONE, SHAPE = numpy_helper.from_array(np.ones(1, np.float32)), np.array([8, 8])
MADE = {
    "ConstantOfShape": [node("ConstantOfShape", "shape", "v", value=ONE)],
    "ConstantOfShape 'u'": [node("ConstantOfShape", "shape", "u"), node("Add", "u s", "v")],
    "Expand": [node("Expand", "s shape", "v")],
    "Tile": [node("Tile", "cell shape", "v")],
    "EyeLike": [node("EyeLike", "whole", "v", dtype=TensorProto.FLOAT)],
    "RandomNormalLike": [node("RandomNormalLike", "w", "v")],
    "OneHot": [node("OneHot", "rows depth pair", "v")],
    "Where": [node("Where", "flags s s", "v")],
    "Range": [node("Range", "s top s", "u"), node("Reshape", "u shape", "v")],
}
INGREDIENTS = {
    **{"shape": SHAPE, "s": np.array(1, np.float32), "top": np.array(65, np.float32), "w": W},
    **{"cell": random(1, 1), "whole": np.ones((8, 8), np.int64), "flags": W > 0},
    **{"rows": np.arange(8), "depth": np.array(8), "pair": random(2)},
}


@pytest.mark.parametrize("maker", MADE)
def test_a_weight_that_is_made_is_not_taken_for_its_ingredients(source, maker):
    with pytest.warns(SparseWarning, match="no eligible weight"):
        (found,) = check(save(model([*MADE[maker], PRODUCT], **INGREDIENTS), source)).weights
    assert (found.name, found.dtype, found.shape) == ("v", "float32", (8, 8))
    assert found.status == "skipped" and f"made by {maker}" in found.reason


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (node("Gather", "pair whole", "v"), "pair"),
        (node("Where", "flags w s", "v"), "w"),
        (node("Spread", "pair whole", "v", domain="vendor"), "pair"),
    ],
)
def test_indices_and_conditions_are_never_the_weight(source, step, name):
    with pytest.warns(SparseWarning, match="no eligible weight"):
        (found,) = check(save(model([step, PRODUCT], **INGREDIENTS), source)).weights
    assert found.name == name and f"behind {step.op_type}" in found.reason


def test_a_sparse_initializer_is_skipped(skips):
    proto = model([DIRECT])
    values, indices = tensor("w", random(4)), numpy_helper.from_array(np.arange(4))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [8, 8]))
    skips(proto, "sparse tensor")


@pytest.mark.parametrize("name", ["w", "v", "flip", "layer/0", r"re:layer/\d", "re:la"])
def test_the_skip_list_takes_weights_nodes_and_regexes(skips, name):
    call = node("Dense", "x v", "y", domain="local", name="layer/0")
    nodes = [node("Transpose", "w", "v", name="flip"), call]
    skips(model(nodes, functions=[dense_function()], w=W), "skip list", skip=[name])


@pytest.mark.parametrize("name", ["prod", "re:duct", "", "."])
def test_a_skip_name_that_matches_nothing_warns(source, result, name):
    with pytest.warns(SparseWarning, match="matches no weight"):
        report = prune(save(linear(W), source), result, skip=[name])
    assert report.weights[0].status == "pruned"


def test_check_points_at_the_group_in_the_stored_weight(source):
    weight = np.zeros((2, 8, 3), np.float32)
    weight[1, 5:, 2] = 1
    assert check(save(linear(weight), source)).weights[0].reason == "3 nonzeros at [1, 4:8, 2]"


RECURSE = node("Again", "x", "y", domain="local")
DAMAGED = {
    "perm": model([node("Transpose", "w", "v", perm=[0, 0]), PRODUCT], w=W),
    "3 axes": model([node("Gemm", "x w", "y")], w=random(4, 4, 4)),
    "its own output": model([node("Identity", "y", "v"), PRODUCT]),
    "calls itself": model([RECURSE], functions=[function("Again", "x", "y", [RECURSE])]),
    "has 0 bytes": linear(TensorProto(name="w", dims=[4, 4], data_type=TensorProto.FLOAT)),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_model_is_refused(source, result, cause):
    with pytest.raises(CheckpointError, match=f"{cause}.*export it again"):
        prune(save(DAMAGED[cause], source), result)
    assert list(source.parent.iterdir()) == [source]
