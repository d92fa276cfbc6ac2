"""Every use of a private API of Keras or TensorFlow by `rfpad.keras`.

`tests/keras/test_private.py` has a test for each, which fails when a release withdraws it.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, symbolic_scope
from keras.src.models import cloning
from keras.src.models.functional import Functional

from rfpad_tensorflow.internals import compiles_with_xla as compiles_with_xla

Tensor = Any
FUNCTIONAL: Any = Functional
"""The class of the models that `keras.Model(inputs, outputs)` makes."""

MASK_SETTER = "_set_mask_metadata"
"""The method with which a layer puts masks on its outputs, after `call`."""

MOMENTS = "_moments"
"""The method from which `BatchNormalization` takes its statistics. rfpad's layer overrides it."""

TRACED: Any = tf.types.experimental.PolymorphicFunction


def attached_mask(x: Tensor) -> Tensor | None:
    """The mask that travels with a tensor."""
    return getattr(x, "_keras_mask", None)


def attach_mask(x: Tensor, mask: Tensor | None) -> None:
    """Make a mask travel with a tensor."""
    x._keras_mask = mask


def sublayers(layer: Any) -> list[Any]:
    """The layers that a layer holds directly. A `keras.ops` node holds none."""
    if not isinstance(layer, keras.layers.Layer):
        return []
    return list(layer._flatten_layers(include_self=False, recursive=False))


def graph_model(layer: Any) -> Any | None:
    """The functional model that a layer is, or that a built `Sequential` runs."""
    model = layer._functional if isinstance(layer, keras.Sequential) else layer
    return model if isinstance(model, Functional) else None


def nodes(model: Any, *, with_masks: bool = True) -> list[tuple[Any, list[Tensor], list[Tensor]]]:
    """The layer, symbolic inputs and outputs of each node of a functional model, inputs first.

    Without `with_masks`, the inputs leave out what a node is given as `mask=`.
    """
    found = []
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            kwargs = {k: v for k, v in node.arguments.kwargs.items() if with_masks or k != "mask"}
            given = keras.tree.flatten((node.arguments.args, kwargs))
            inputs = list(filter(keras.backend.is_keras_tensor, given))
            found.append((node.operation, inputs, node.output_tensors))
    return found


def edit_keyword_arguments(
    model: Any, edit: Callable[[Any, dict[str, Any]], dict[str, Any]]
) -> None:
    """Replace the keyword arguments of each node of a functional model with `edit(layer, them)`.

    Nodes that the outputs then no longer need leave the model.
    """
    is_changed = False
    for node in (node for level in model._nodes_by_depth.values() for node in level):
        old = node.arguments
        new = type(old)(*old.args, **edit(node.operation, old.kwargs))
        if (
            len(new.keras_tensors) != len(old.keras_tensors)
            or new.kwargs.keys() != old.kwargs.keys()
        ):
            node.arguments, is_changed = new, True
    if is_changed:
        fresh = keras.Model(model.input, model.output)
        for name in ("_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth", "_layers"):
            vars(model)[name] = vars(fresh)[name]


def after_cloning(action: Callable[[Any, Any], None]) -> None:
    """From now on, call `action(model, clone)` when `clone_model` has rebuilt a graph of layers."""

    def clone_and_act(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        clone = original(model, *args, **kwargs)
        action(model, clone)
        return clone

    for name in ("_clone_sequential_model", "_clone_functional_model"):
        setattr(cloning, name, functools.partial(clone_and_act, getattr(cloning, name)))


def refresh_call_signature(layer: Any) -> None:
    """Update what Keras worked out from a layer's class in `__init__`, after that has changed."""
    signature = inspect.signature(type(layer).call.__get__(layer))
    layer._call_signature = signature
    layer.call_signature_parameters = list(signature.parameters)
    layer._call_has_mask_arg = "mask" in signature.parameters


def forget_traces(layer: Any) -> None:
    """Drop the graphs of `fit`, `evaluate` and `predict`, and of the layer's own tf.functions."""
    if isinstance(layer, keras.Model):
        layer.train_function = layer.test_function = layer.predict_function = None
    for cls in type(layer).__mro__:
        for method in vars(cls).values():
            if isinstance(method, TRACED):
                method._descriptor_cache.pop(layer, None)
    for name, function in list(vars(layer).items()):
        if isinstance(function, TRACED):
            setattr(layer, name, function._clone(function.python_function))


def inlined(layer: Any, method: Any) -> Any:
    """A method of a layer's class, bound. A `tf.function` gives its body, which masks can enter."""
    if not isinstance(method, TRACED):
        return method.__get__(layer, type(layer))
    context = tf.__internal__.autograph.control_status_ctx()
    return tf.__internal__.autograph.tf_convert(method.python_function, context).__get__(layer)


def infers_shapes() -> bool:
    """Whether Keras is running a layer only to find the shapes of its outputs."""
    return bool(symbolic_scope.in_symbolic_scope())


def inherited_arguments() -> dict[str, Any]:
    """The live record of what layers inherit from the layers around them, such as `training`."""
    context = global_state.get_global_attribute("current_call_ctx")
    return {} if context is None else vars(context)


@contextlib.contextmanager
def scratch_graph() -> Iterator[Any]:
    """Trace into a graph that never runs."""
    with tf.__internal__.FuncGraph("rfpad_trial").as_default() as graph:
        yield graph


def global_random_state() -> Any:
    """The variable behind `keras.random` calls that are given no seed."""
    from keras.src.random.seed_generator import global_seed_generator

    return global_seed_generator().state


def is_random_state(variable: Any) -> bool:
    """Whether a variable is the state of a seed generator."""
    return bool(variable.name == "seed_generator_state")


def keep_masks_in_casts(layer: Any) -> None:
    """Older releases of Keras lose the mask of an input that a layer casts to its own dtype."""
    original = vars(layer)["_dtype_policy"]
    if _casts_keep_masks() or "convert_input" in vars(original):
        return
    policy = copy.copy(original)  # the original may be shared
    policy.convert_input = functools.partial(_cast_with_mask, original.convert_input)
    vars(layer)["_dtype_policy"] = policy


def _cast_with_mask(cast: Callable[..., Any], x: Any, *options: Any) -> Any:
    y = cast(x, *options)
    if y is not x and attached_mask(x) is not None:
        attach_mask(y, attached_mask(x))
    return y


@functools.cache
def _casts_keep_masks() -> bool:
    with tf.init_scope():
        x = tf.zeros((1, 1, 1))
        attach_mask(x, tf.ones((1, 1), tf.bool))
        return attached_mask(keras.layers.Identity(dtype="float64", name="probe")(x)) is not None
