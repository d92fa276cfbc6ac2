"""Planting one fault at random in a torch model or an ONNX graph, and taking it out again."""

import contextlib

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn


def _spoilt(weight):
    """Wrong versions of a weight, by what went wrong."""
    wrong = {"scaled": weight * 1.1, "left out": weight * 0}
    if weight.ndim > 2 and weight.shape[-1] > 1:
        wrong["flipped"] = weight[..., ::-1]
    if weight.ndim > 1 and weight.shape[0] == weight.shape[1] > 1:
        wrong["transposed"] = weight.swapaxes(0, 1)
    return wrong


def _pick(rng, choices):
    choices = list(choices)
    return choices[rng.integers(len(choices))]


@contextlib.contextmanager
def fault_in_module(model, rng):
    """Give the name of the module, and what is wrong with it."""
    by_kind = {}
    for name, module in model.named_modules():
        if faults := list(_module_faults(model, name, module)):
            by_kind.setdefault(type(module), []).append((name, faults))
    name, faults = _pick(rng, _pick(rng, by_kind.values()))
    holder, attribute, value = _pick(rng, faults)
    what, before = attribute, getattr(holder, attribute)
    if value is None:
        how, array = _pick(rng, _spoilt(before.detach().numpy()).items())
        what, value = f"{attribute} {how}", nn.Parameter(torch.tensor(array.copy()), False)
    setattr(holder, attribute, value)
    try:
        yield name, what
    finally:
        setattr(holder, attribute, before)


def _module_faults(model, name, module):
    for attribute, _ in module.named_parameters(recurse=False):
        # A softmax does not see the bias of the keys.
        if attribute in ("weight", "bias") and not f"{name}.{attribute}".endswith("k_proj.bias"):
            yield module, attribute, None
    if hasattr(module, "eps"):
        yield module, "eps", 1e-3 if module.eps != 1e-3 else 1e-5
    if isinstance(module, nn.Conv2d) and module.padding != (0, 0):
        yield module, "padding_mode", "reflect"
    if type(module).__name__ in ("ReLU", "GELUActivation"):
        parent, _, own = name.rpartition(".")
        other = nn.LeakyReLU() if isinstance(module, nn.ReLU) else nn.GELU("tanh")
        yield model.get_submodule(parent), own, other


@contextlib.contextmanager
def fault_in_node(model, rng):
    """Give the name of the node, and what is wrong with it."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    by_kind = {}
    for node in model.graph.node:
        if faults := list(_node_faults(node, stored)):
            by_kind.setdefault(node.op_type, []).append((node, faults))
    node, faults = _pick(rng, _pick(rng, by_kind.values()))
    what, value = _pick(rng, faults)
    before, count = onnx.NodeProto(), len(model.graph.initializer)
    before.CopyFrom(node)
    if what == "weight":
        what, array = _pick(rng, _spoilt(numpy_helper.to_array(stored[node.input[value]])).items())
        node.input[value] += "_wrong"
        model.graph.initializer.append(numpy_helper.from_array(array.copy(), node.input[value]))
    elif what == "op":
        node.op_type = value
    else:
        (attribute,) = (attribute for attribute in node.attribute if attribute.name == what)
        attribute.CopyFrom(helper.make_attribute(what, value))
    try:
        yield node.name, what
    finally:
        node.CopyFrom(before)
        del model.graph.initializer[count:]


def _node_faults(node, stored):
    for index, name in enumerate(node.input):
        is_weight = name in stored and np.prod(stored[name].dims) > 10
        if is_weight and not name.endswith("k_proj.bias"):
            yield "weight", index
    for attribute in node.attribute:
        if attribute.name == "epsilon":
            yield "epsilon", 1e-3
        if attribute.name == "pads" and list(attribute.ints) == [1, 1, 1, 1]:
            yield "pads", [0, 0, 2, 2]
    if other := {"Relu": "LeakyRelu", "Erf": "Tanh", "Softmax": "LogSoftmax"}.get(node.op_type):
        yield "op", other
