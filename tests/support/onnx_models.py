"""Small ONNX models, and a 2:4 rule that shares no code with the product's."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper, numpy_helper, TensorProto = onnx.helper, onnx.numpy_helper, onnx.TensorProto

BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def two_four(values, axis):
    moved = np.moveaxis(values, axis, -1)
    groups = moved.reshape(-1, 4).copy()
    order = np.argsort(-np.abs(groups.astype(np.float64)), axis=1, kind="stable")
    np.put_along_axis(groups, order[:, 2:], 0, axis=1)
    return np.moveaxis(groups.reshape(moved.shape), -1, axis)


def tensor(name, values, raw=True):
    if raw:
        return numpy_helper.from_array(values, name)
    data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    result = TensorProto(name=name, dims=values.shape, data_type=data_type)
    if values.dtype == np.float32:
        result.float_data.extend(values.ravel().tolist())
    else:
        result.int32_data.extend(values.view(np.uint16).ravel().tolist())
    return result


def node(operator, inputs, outputs, **attributes):
    return helper.make_node(operator, inputs.split(), outputs.split(), **attributes)


def graph(nodes, inputs="x", outputs="y", **weights):
    def declare(names):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in names.split()]

    stored = [w if isinstance(w, TensorProto) else tensor(name, w) for name, w in weights.items()]
    return helper.make_graph(nodes, "graph", declare(inputs), declare(outputs), stored)


def model(nodes, inputs="x", outputs="y", functions=(), **weights):
    return helper.make_model(
        graph(nodes, inputs, outputs, **weights),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("local", 1)],
        functions=functions,
    )


def function(name, inputs, outputs, nodes, **options):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function(
        "local", name, inputs.split(), outputs.split(), nodes, opsets, **options
    )


def linear(weight):
    return model([node("MatMul", "x w", "y", name="product")], w=weight)


def save(proto, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def stored(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def evaluate(path, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    # Its fused kernels for quantized weights also round the activations.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options).run(None, inputs)[0]


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()
