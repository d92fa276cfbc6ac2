"""Every private part of torch that rfpad uses, so that a new release breaks it in one place.

Each name here has a test in `tests/torch/test_internals.py` that fails when torch changes it.
Only the private attributes of modules and tensors, such as their tables of hooks, are read where
they are needed. That file tests them too. Functions import torch's slower subpackages themselves.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm, conv, padding, pooling
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree

MODEL_STATE_LOADER = "torch.distributed.checkpoint.state_dict", "_load_model_state_dict.__wrapped__"
"""The module and name of the function behind `set_model_state_dict` and `set_state_dict`.

It takes the model, the state dict and the `StateDictOptions`. `torch.no_grad` wraps it.
"""


def is_in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does to recompute activations."""
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether a `torch.func` transform, a dispatch mode or forward-mode autograd is active."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def unwrapped_values(x: Tensor) -> Any:
    """Return `x.tolist()`, even inside a `torch.func` transform. Under `vmap`, return None."""
    if not torch._C._are_functorch_transforms_active():
        # A fake tensor names a real device, but like a meta tensor it holds no values.
        return None if x.untyped_storage().device.type == "meta" else x.tolist()
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        if is_batched_by_vmap(x):
            return None
        x = torch._C._functorch.get_unwrapped(x)
    with torch._C._DisableFuncTorch():  # torch 2.6 would wrap the tensor again
        return x.tolist()


def call_outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    """From compiled code, run a function eagerly. Where the graph must be whole, this raises."""
    from torch._dynamo.comptime import comptime

    comptime(
        lambda compiler: compiler.graph_break(
            "rfpad needs torch 2.13 or later to compile an op, a call with lengths, or a padding "
            "that torch.nn lacks. Upgrade torch, or pass fullgraph=False to torch.compile and "
            "strict=False to torch.export."
        )
    )
    return torch.compiler.disable(function)(*args)


def is_batched_by_vmap(x: Tensor) -> bool:
    """Whether the tensor stands for a whole batch of tensors inside `torch.vmap`."""
    return torch._C._functorch.is_batchedtensor(x)


def no_torch_function() -> Any:
    """Return a block in which neither tensor subclasses nor function modes see any call."""
    return torch._C.DisableTorchFunction()


def no_torch_dispatch() -> Any:
    """Return a block in which neither tensor subclasses nor dispatch modes see any op."""
    return torch._C._DisableTorchDispatch()


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward hook or a forward pre-hook of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def checkpoint_key(model: nn.Module, key: str) -> str:
    """Return a state dict's key as distributed checkpoints spell it, without wrappers' names."""
    from torch.distributed.checkpoint.state_dict import _get_fqns

    (spelt,) = _get_fqns(model, key)
    return spelt


def store_of(group: Any) -> Any:
    """Return the key-value store of a process group, or None."""
    return distributed.distributed_c10d._get_process_group_store(group)


def after_first_collective(wrapper: DistributedDataParallel, action: Callable[[], None]) -> None:
    """Run an action while the wrapper is being built, once its ranks have compared their shapes."""

    def act_then_go_on(*args: Any, **kwargs: Any) -> None:
        del vars(wrapper)["_ddp_init_helper"]
        action()
        wrapper._ddp_init_helper(*args, **kwargs)

    vars(wrapper)["_ddp_init_helper"] = act_then_go_on


def waits_for_all_ranks(wrapper: DistributedDataParallel) -> bool:
    """Whether the wrapper that is being built has `init_sync=True`. It does not store that."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is wrapper:
            is_torchs = frame.f_globals["__name__"] == DistributedDataParallel.__module__
            if is_torchs:
                return bool(frame.f_locals.get("init_sync", True))
        frame = frame.f_back
    return False


def built_padding(conv: Any) -> tuple[tuple[int, int], ...]:
    """Return the padding of each axis that a stock conv applies in any mode but "zeros"."""
    cells = conv._reversed_padding_repeated_twice
    return tuple(zip(cells[-2::-2], cells[::-2], strict=True))


def set_built_padding(conv: Any, padding: tuple[tuple[int, int], ...]) -> None:
    """Set what `built_padding` returns."""
    conv._reversed_padding_repeated_twice = [cells for pair in padding[::-1] for cells in pair]


# What `rfpad.torch.with_lengths` needs to trace a model.

DispatchMode = _python_dispatch.TorchDispatchMode
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
map_only: Callable[[Any, Callable[[Any], Any], Any], Any] = _pytree.tree_map_only
assert_in_graph = torch._assert_async


def schema(op: Any) -> Any:
    """Return the declared arguments of an ATen op."""
    return op._schema


def decomposition(op: Any) -> Callable[..., Any] | None:
    """Return torch's own definition of an ATen op by other ops, if it is defined in that way."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return functools.partial(op._op_dk, key)
    return None


def tensor_without_data(kind: Any, sizes: Sequence[Any], dtype: Any, device: Any) -> Any:
    """Return a tensor of a subclass whose questions about strides reach the dispatch mode."""
    return torch.Tensor._make_wrapper_subclass(
        kind,
        sizes,
        strides=[0] * len(sizes),
        storage_offset=0,
        dtype=dtype,
        device=device,
        dispatch_sizes_strides_policy="strides",
    )


def ops_kept_whole() -> Any:
    """Return a block in which dispatch modes see ops such as `linear` before they are split up."""
    keys = torch._C.DispatchKey
    skipped = torch._C.DispatchKeySet(keys.ADInplaceOrView)
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
        skipped |= torch._C.DispatchKeySet(getattr(keys, name))
    return torch._C._ExcludeDispatchKeyGuard(skipped)


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Hide a block from `torch.export` and from other function and dispatch modes."""
    stack = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with _python_dispatch._disable_current_modes():
            yield
    finally:
        for mode in reversed(stack):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that models avoid reading their data."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def is_exporting() -> bool:
    """Whether an exporter is tracing. torch 2.6 takes a strict export for `torch.compile`."""
    if hasattr(torch.compiler, "is_exporting"):
        return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]
    return not torch.compiler.is_dynamo_compiling()


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's plain attributes, parameters and buffers, without looking any up."""
    return {**vars(module), **module._parameters, **module._buffers}


def compile_again_unless(holds: Any) -> None:
    """Make the graph that is being compiled valid only while `holds()` is true."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add_guard(builder: Any, guard: Any) -> None:
        add, text = builder.guard_manager.root.add_lambda_guard, ["rfpad: the model is unchanged"]
        try:
            add(lambda _: holds(), text, None)
        except TypeError:  # Older releases take no stack.
            add(lambda _: holds(), text)

    install_guard(GlobalStateSource().make_guard(add_guard))


def forward_hooks(module: nn.Module) -> tuple[int, ...]:
    """Return the ids of the hooks that run before or after a module's `forward`."""
    return (*module._forward_pre_hooks, *module._forward_hooks)


# What `rfpad.torch.lengths` needs. It calls some of these for every op, so they are bound directly.

BatchNorm = batchnorm._BatchNorm
NormWithStatistics = batchnorm._NormBase
WINDOW_LAYERS = (
    conv._ConvNd,
    *(pooling._MaxPoolNd, pooling._AvgPoolNd, pooling._LPPoolNd),
    *(pooling._AdaptiveMaxPoolNd, pooling._AdaptiveAvgPoolNd),
    *(padding._CircularPadNd, padding._ConstantPadNd),
    *(padding._ReflectionPadNd, padding._ReplicationPadNd),
)
"""The base classes of torch.nn's convs, pools and padding layers."""
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
count_function_modes = torch._C._len_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_func_transform = torch._C._are_functorch_transforms_active
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
set_grad_enabled = torch._C._set_grad_enabled
is_jit_tracing = torch._C._is_tracing
make_wrapper_subclass = Tensor._make_wrapper_subclass
leaves = _pytree.tree_leaves


def is_fake(tensor: Tensor) -> bool:
    """Whether a tensor is one of those without data that a compiler traces with."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def storage_id(tensor: Tensor) -> int:
    """Return a number that is equal for tensors which share their storage, even an empty one."""
    return int(tensor.untyped_storage()._cdata)


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor may use this tensor's storage."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # torch 2.6 has it only in CUDA builds
        return True
    # The tensor holds it once, and so does the Python object for the storage.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def call_python_body(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function of `torch.nn.functional`, so that function modes see only what it calls."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, (), tuple(args), kwargs)
    # Older releases lack that, so a copy of the function is told that nothing overrides it.
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    return FunctionType(function.__code__, names, None, function.__defaults__)(*args, **kwargs)
