"""One description of an image model, built in torch, in Keras and as an ONNX graph.

Step 3 is named `torch3`, `keras3` and `onnx3`, and what a framework needs around it has a suffix.
Weights are written in torch's layout.
"""

import copy
import re
from types import SimpleNamespace as Step

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import rfpad

ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid"}


def random_net(seed):
    """The steps of a model, and an input with its channels first."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def normal(*shape, scale=1.0):
        return np.float32(rng.normal(size=shape) * scale)

    def conv(inputs, outputs, stride):
        weight = normal(outputs, inputs, 3, 3, scale=(inputs * 4.5) ** -0.5)
        pads = (0, 1) if stride == 2 else (1, 1)
        return Step(op="conv", stride=stride, pads=pads, weight=weight, bias=normal(outputs) / 4)

    def norm(width):
        gain, variance = np.float32(rng.uniform(0.3, 1.5, (2, width)))
        bias, mean = normal(2, width, scale=0.3)
        return Step(op="norm", eps=1e-3, weight=gain, bias=bias, mean=mean, variance=variance)

    def activation():
        return pick(Step(op="leaky", slope=0.2), Step(op=pick(*ACTIVATIONS)))

    x = normal(pick(1, 2), 3, size := pick(8, 16, 32), size)
    width = pick(4, 8, 16)
    steps, size = [conv(3, width, 2), norm(width), activation()], size // 2
    for _ in range(3):
        block = pick("residual", "plain", "pool")
        if block == "pool":
            steps.append(Step(op=pick("max", "mean"), counts_padding=False))
        start = len(steps) - 1
        steps += [conv(width, width, 1), *[norm(width)] * pick(0, 1, 1), activation()]
        if block == "residual":
            steps += [conv(width, width, 1), Step(op="add", other=start), activation()]
    features = width * size * size
    weight = normal(12, features, scale=features**-0.5)
    steps += [
        Step(op="flatten", is_channels_last=True),
        Step(op="dense", weight=weight, bias=normal(12)),
        activation(),
        Step(op="dense", weight=normal(12, 12, scale=0.3), bias=normal(12)),
    ]
    return steps, x


def with_fault(steps, seed, framework):
    """A copy with one wrong step, its index, and a pattern for what the report must say."""
    rng, steps = np.random.default_rng(seed), copy.deepcopy(steps)
    while True:
        step = steps[index := int(rng.integers(len(steps)))]
        if faults := list(_faults(step, framework)):
            said, changes = faults[rng.integers(len(faults))]
            vars(step).update(changes)
            return steps, index, said


def _faults(step, framework):
    if step.op == "conv":
        yield "windows lie elsewhere", {"pads": (1, 1) if step.stride == 2 else (2, 0)}
        yield "is flipped", {"weight": step.weight[..., ::-1, ::-1].copy()}
        yield "spatial axes are swapped", {"weight": step.weight.swapaxes(2, 3).copy()}
    if step.op in ("conv", "dense"):
        yield "left out|no bias|folded bias", {"bias": step.bias * 0}
        if len(step.weight) == step.weight.shape[1]:
            yield "is transposed", {"weight": step.weight.swapaxes(0, 1).copy()}
    if step.op == "norm":
        yield "eps", {"eps": 1e-5}
        yield "left out|norm's weights", {"mean": step.mean * 0}
    if step.op == "leaky":
        yield "0.2, and is 0.01|=0.2", {"slope": 0.01}
    if step.op in ACTIVATIONS:
        yield "It computes", {"op": "tanh" if step.op == "relu" else "relu"}
    if step.op == "mean" and framework != "keras":
        yield "count in a mean", {"counts_padding": True}
    if step.op == "flatten":
        yield "in another order", {"is_channels_last": False}


def step_of(name):
    return int(match[0]) if (match := re.search(r"\d+", name or "")) else None


class TorchNet(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        for index, step in enumerate(steps):
            if step.op == "conv" and step.pads[0] != step.pads[1]:
                self.add_module(f"torch{index}_pad", nn.ZeroPad2d(step.pads * 2))
            if step.op != "add":
                self.add_module(f"torch{index}", layer := _torch_layer(step))
                for name, weight in layer.state_dict().items():
                    own = {"running_mean": "mean", "running_var": "variance"}.get(name, name)
                    weight.copy_(torch.tensor(getattr(step, own, 0)))
        self.eval()

    def forward(self, x):
        outputs = []
        for index, step in enumerate(self.steps):
            if step.op == "add":
                x = x + outputs[step.other]
            elif step.op == "flatten" and step.is_channels_last:
                x = x.permute(0, 2, 3, 1)
            for name in (f"torch{index}_pad", f"torch{index}"):
                x = getattr(self, name)(x) if hasattr(self, name) else x
            outputs.append(x)
        return x


def _torch_layer(step):
    match step.op:
        case "conv":
            padding = step.pads[0] if step.pads[0] == step.pads[1] else 0
            return nn.Conv2d(*step.weight.shape[1::-1], 3, step.stride, padding)
        case "norm":
            return nn.BatchNorm2d(len(step.weight), step.eps)
        case "dense":
            return nn.Linear(*step.weight.shape[::-1])
        case "leaky":
            return nn.LeakyReLU(step.slope)
        case "max":
            return nn.MaxPool2d(3, 1, 1)
        case "mean":
            return nn.AvgPool2d(3, 1, 1, count_include_pad=step.counts_padding)
    return {"flatten": nn.Flatten, "relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}[
        step.op
    ]()


def keras_net(steps, shape, keras):
    """An activation that follows a conv or a dense layer becomes its option."""
    layers, outputs = keras.layers, []
    x = given = keras.Input(shape[1:])
    for index, step in enumerate(steps):
        name, weights = f"keras{index}", []
        after = steps[index + 1].op if index + 1 < len(steps) else None
        fused = after if after in ACTIVATIONS else None
        if step.op == "conv":
            is_same = step.pads == ((0, 1) if step.stride == 2 else (1, 1))
            if not is_same:
                x = layers.ZeroPadding2D((step.pads, step.pads), name=f"{name}_pad")(x)
            padding = "same" if is_same else "valid"
            layer = layers.Conv2D(
                len(step.weight), 3, step.stride, padding, activation=fused, name=name
            )
            weights = [step.weight.transpose(2, 3, 1, 0), step.bias]
        elif step.op == "dense":
            layer = layers.Dense(len(step.weight), fused, name=name)
            weights = [step.weight.T, step.bias]
        elif step.op == "norm":
            layer = layers.BatchNormalization(epsilon=step.eps, name=name)
            weights = [step.weight, step.bias, step.mean, step.variance]
        elif step.op in ("max", "mean"):
            kind = layers.MaxPooling2D if step.op == "max" else layers.AveragePooling2D
            layer = kind(3, 1, "same", name=name)
        elif step.op == "flatten":
            if not step.is_channels_last:
                x = layers.Permute((3, 1, 2), name=f"{name}_turn")(x)
            layer = layers.Flatten(name=name)
        elif step.op == "add":
            layer, x = layers.Add(name=name), [x, outputs[step.other]]
        elif step.op == "leaky":
            layer = layers.LeakyReLU(step.slope, name=name)
        elif steps[index - 1].op in ("conv", "dense"):
            outputs.append(x)
            continue
        else:
            layer = layers.Activation(step.op, name=name)
        outputs.append(x := layer(x))
        layer.set_weights(weights)
    return keras.Model(given, x)


def onnx_session(steps, shape):
    """As an exporter does, this folds each batch norm into the conv before it."""
    nodes, stored, outputs = [], [], ["x"]

    def node(op, name, *weights, others=(), **attributes):
        names = [f"{name}.{role}" for role in ("weight", "bias")[: len(weights)]]
        stored.extend(map(numpy_helper.from_array, weights, names))
        inputs = [nodes[-1].output[0] if nodes else "x", *others, *names]
        nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))

    for index, step in enumerate(steps):
        name = f"onnx{index}"
        if step.op == "conv":
            weight, bias = step.weight, step.bias
            if (norm := steps[index + 1]).op == "norm":
                scale = norm.weight / np.sqrt(norm.variance + np.float32(norm.eps))
                weight, bias = weight * scale[:, None, None, None], (bias - norm.mean) * scale
                bias = bias + norm.bias
            pads = np.repeat(step.pads, 2).tolist()
            node("Conv", name, weight, bias, pads=pads, strides=[step.stride] * 2)
        elif step.op == "dense":
            node("MatMul", name, step.weight.T.copy())
            node("Add", f"{name}_bias", step.bias)
        elif step.op == "max":
            node("MaxPool", name, kernel_shape=[3, 3], pads=[1] * 4)
        elif step.op == "mean":
            counts = int(step.counts_padding)
            node("AveragePool", name, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counts)
        elif step.op == "flatten":
            if step.is_channels_last:
                node("Transpose", f"{name}_turn", perm=[0, 2, 3, 1])
            node("Flatten", name)
        elif step.op == "add":
            node("Add", name, others=[outputs[step.other + 1]])
        elif step.op == "leaky":
            node("LeakyRelu", name, alpha=step.slope)
        elif step.op != "norm":
            node(ACTIVATIONS[step.op], name)
        outputs.append(nodes[-1].output[0])
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    result = helper.make_tensor_value_info(outputs[-1], TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "net", [given], [result], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString())


def record(path, model, *inputs):
    """Take a snapshot of one call of a model of any framework."""
    with rfpad.snapshot(path):
        if isinstance(model, onnxruntime.InferenceSession):
            model.run(None, {i.name: x for i, x in zip(model.get_inputs(), inputs, strict=True)})
        elif isinstance(model, nn.Module):
            model(*map(torch.tensor, inputs))
        else:
            model(*inputs)
    return path


def record_net(path, framework, steps, x):
    if framework == "torch":
        return record(path, TorchNet(steps), x)
    if framework == "onnx":
        return record(path, onnx_session(steps, x.shape), x)
    x = x.transpose(0, 2, 3, 1)
    return record(path, keras_net(steps, x.shape, __import__(framework)), x)
