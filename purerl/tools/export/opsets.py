"""Lowering a model to the newest opset that older Unity runtimes read."""

import copy
from typing import Any

OLD_OPSET = 15
OLD_IR_VERSION = 8
ONLY_GAINED_TYPES = {"Where", "GreaterOrEqual", "LessOrEqual", "LeakyRelu", "PRelu", "Identity"}


def lowered(model: Any) -> tuple[Any, str | None]:
    """The model at the old opset; or else unchanged, with the operator that stands in the way."""
    import onnx

    old = copy.deepcopy(model)
    constants = {each.name: each for each in old.graph.initializer}
    del old.graph.node[:]
    for node in copy.deepcopy(model.graph.node):
        since = onnx.defs.get_schema(node.op_type, model.opset_import[0].version).since_version
        nodes = [node] if since <= OLD_OPSET else _older_nodes(onnx, node, constants, old.graph)
        if nodes is None:
            return model, node.op_type
        old.graph.node.extend(nodes)
    old.opset_import[0].version, old.ir_version = OLD_OPSET, OLD_IR_VERSION
    return old, None


def _older_nodes(onnx: Any, node: Any, constants: dict[str, Any], graph: Any) -> list[Any] | None:
    make = onnx.helper.make_node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if node.op_type in ONLY_GAINED_TYPES or (node.op_type == "Pad" and len(node.input) <= 3):
        return [node]
    if node.op_type.startswith("Reduce") and all(name in constants for name in node.input[1:]):
        given = [onnx.numpy_helper.to_array(constants[name]).tolist() for name in node.input[1:]]
        axes = {"axes": given[0]} if given else {}
        keep = attributes.get("keepdims", 1)
        return [make(node.op_type, node.input[:1], node.output, keepdims=keep, **axes)]
    if node.op_type == "Split":
        return [make("Split", node.input, node.output, axis=attributes.get("axis", 0))]
    if node.op_type == "LayerNormalization" and attributes.get("axis", -1) == -1:
        value, scale, *bias = node.input
        mean, centred, square, variance, eps, padded, spread, unit, scaled = (
            f"{node.output[0]}.{k}" for k in range(9)
        )
        epsilon = [attributes.get("epsilon", 1e-5)]
        graph.initializer.append(onnx.helper.make_tensor(eps, onnx.TensorProto.FLOAT, [], epsilon))
        return [
            make("ReduceMean", [value], [mean], axes=[-1]),
            make("Sub", [value, mean], [centred]),
            make("Mul", [centred, centred], [square]),
            make("ReduceMean", [square], [variance], axes=[-1]),
            make("Add", [variance, eps], [padded]),
            make("Sqrt", [padded], [spread]),
            make("Div", [centred, spread], [unit]),
            make("Mul", [unit, scale], [scaled]),
            make("Add" if bias else "Identity", [scaled, *bias], node.output[:1]),
        ]
    return None
