"""The bits of a TensorProto, in whichever field holds them."""

import math

import numpy as np
from onnx import TensorProto, helper

from hf_sparse.errors import CheckpointError

PRUNABLE: dict[int, str] = {
    TensorProto.FLOAT: "<u4",
    TensorProto.FLOAT16: "<u2",
    TensorProto.BFLOAT16: "<u2",
}
_FLOAT_DATA_TAG = bytes([TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])  # 2: a run of bytes.


def type_name(tensor: TensorProto) -> str:
    if tensor.data_type not in TensorProto.DataType.values():
        return f"type {tensor.data_type}"
    name = TensorProto.DataType.Name(tensor.data_type).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def most_bytes(tensor: TensorProto) -> int:
    """The size of the values: exact, except that types below 8 bits count as a byte each."""
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise CheckpointError(
            f"The onnx package does not know {type_name(tensor)}, which {tensor.name!r} has. "
            "Upgrade the package."
        )
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def inline_bytes(tensor: TensorProto) -> bytes:
    """The little-endian values of a prunable tensor that is inside the model's file."""
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    if tensor.data_type != TensorProto.FLOAT:
        return np.array(tensor.int32_data, np.int32).astype("<u2").tobytes()
    # Python's floats would change a signalling NaN. The field's wire form is the raw bytes.
    alone = TensorProto()
    alone.CopyFrom(tensor)
    alone.DiscardUnknownFields()
    for field in set(TensorProto.DESCRIPTOR.fields_by_name) - {"float_data"}:
        alone.ClearField(field)
    return alone.SerializeToString()[-4 * len(tensor.float_data) :]


def set_inline_bytes(tensor: TensorProto, data: bytes) -> None:
    """Replaces the values, in the field that held them."""
    if tensor.HasField("raw_data"):
        tensor.raw_data = data
    elif tensor.data_type == TensorProto.FLOAT:
        tensor.ClearField("float_data")
        tensor.MergeFromString(_FLOAT_DATA_TAG + TensorProto(raw_data=data).SerializeToString()[1:])
    else:
        tensor.ClearField("int32_data")
        tensor.int32_data.extend(np.frombuffer(data, "<u2").tolist())


def to_bits(tensor: TensorProto, data: bytes, name: str) -> np.ndarray:
    if len(data) != most_bytes(tensor):
        raise CheckpointError(
            f"Weight {name!r} has {len(data)} bytes, but {type_name(tensor)} {list(tensor.dims)} "
            f"takes {most_bytes(tensor)}. The model is damaged: export it again."
        )
    return np.frombuffer(data, PRUNABLE[tensor.data_type]).reshape(tuple(tensor.dims))
