"""Every private part of torch that rfpad uses, so that a new release breaks it in one place.

`tests/torch/test_internals.py` tests each name, and finds private names anywhere else. This module
imports even if torch has lost one of them: only the code that needs that name then raises.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel

TESTED_RELEASES = ("2.6", "2.13", "2.16")
LENGTHS = "rfpad.torch.lengths, attach and batch_map"
WITH_LENGTHS = "rfpad.torch.with_lengths"


class ChangedTorchError(RuntimeError):
    """The installed release of torch has changed a private part that a feature relies on."""


def changed(feature: str, what: str) -> ChangedTorchError:
    """Return the error for a feature that cannot work, because of what this torch does."""
    return ChangedTorchError(
        f"{feature} cannot run on torch {torch.__version__}, because {what}. Upgrade rfpad, or "
        f'install a release that it was tested with: pip install "torch=={TESTED_RELEASES[-1]}.*".'
    )


class _Missing(type):
    """Stands in for a function or a class that is gone. Any use of it raises."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise changed("This part of rfpad", f"{cls.__name__} is gone")

    __instancecheck__ = __subclasscheck__ = __call__


_missing: dict[str, list[str]] = {LENGTHS: [], WITH_LENGTHS: []}


def _find(path: str, *features: str) -> Any:
    """Look up `"module:name"` inside torch. `features` must not even start without it."""
    module, _, names = f"torch{'.' * (path[0] != ':')}{path}".partition(":")
    try:
        return functools.reduce(getattr, names.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        for feature in features:
            _missing[feature].append(f"{module}.{names}")
        return _Missing(f"{module}.{names}", (), {})


def missing_names(feature: str) -> list[str]:
    """Return the names that a feature needs and this torch lacks."""
    module = torch_module.Module()
    owners: list[tuple[Any, str]]
    owners = [(module, "_parameters _buffers _modules _forward_hooks _forward_pre_hooks")]
    if feature == LENGTHS:
        owners += [(module, _HOOK_TABLES), (torch_module, _GLOBAL_HOOK_TABLES)]
        owners += [(Tensor, "_base _version"), (module, "_call_impl _compiled_call_impl")]
    attributes = [
        name for owner, names in owners for name in names.split() if not hasattr(owner, name)
    ]
    return _missing[feature] + attributes


# How torch is running the current code. Some are called for every op, so they are bound directly.

count_function_modes = _find("_C:_len_torch_function_stack", LENGTHS, WITH_LENGTHS)
pop_function_mode = _find("_C:_pop_torch_function_stack", LENGTHS, WITH_LENGTHS)
push_function_mode = _find("_C:_push_on_torch_function_stack", LENGTHS, WITH_LENGTHS)
has_function_mode = _find("_C:_is_torch_function_mode_enabled", LENGTHS)
count_dispatch_modes = _find("_C:_len_torch_dispatch_stack", LENGTHS)
has_func_transform = _find("_C:_are_functorch_transforms_active", LENGTHS)
is_forward_grad_enabled = _find("_C:_is_fwd_grad_enabled", LENGTHS, WITH_LENGTHS)
set_forward_grad_enabled = _find("autograd.forward_ad:_set_fwd_grad_enabled", LENGTHS)
set_grad_enabled = _find("_C:_set_grad_enabled", LENGTHS)
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
is_batched_by_vmap = _find("_C:_functorch.is_batchedtensor")
no_torch_function = _find("_C:DisableTorchFunction", WITH_LENGTHS)
"""A block in which neither tensor subclasses nor function modes see any call."""
no_torch_dispatch = _find("_C:_DisableTorchDispatch")
"""A block in which neither tensor subclasses nor dispatch modes see any op."""
_backward_task = _find("_C:_current_graph_task_id", LENGTHS)
_no_dispatch_modes = _find("utils._python_dispatch:_disable_current_modes", LENGTHS, WITH_LENGTHS)
_can_see_transforms = hasattr(forward_ad, "_current_level") and not any(
    type(function) is _Missing for function in (count_dispatch_modes, has_func_transform)
)

COMPILER_ENTRY = "torch._dynamo.eval_frame", "_callback_from_stance"
"""The module and name of the function that each call of compiled code passes its callback to."""
JIT_TRACE = "torch.jit._trace", "trace"
"""The module and name of the function behind `torch.jit.trace`."""
MODEL_STATE_LOADER = "torch.distributed.checkpoint.state_dict", "_load_model_state_dict.__wrapped__"
"""The module and name of the function behind `set_model_state_dict` and `set_state_dict`.

It takes the model, the state dict and the `StateDictOptions`. `torch.no_grad` wraps it.
"""


def is_in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does to recompute activations."""
    return bool(_backward_task() != -1)


def is_transformed() -> bool:
    """Whether a `torch.func` transform, a dispatch mode or forward-mode autograd is active."""
    if not _can_see_transforms:
        return True  # Ops then take their plain path, which is right either way.
    return bool(has_func_transform() or count_dispatch_modes() or forward_ad._current_level >= 0)


def is_fx_tracing() -> bool:
    """Whether `torch.fx` is tracing. The public function for that logs a warning."""
    tracing = sys.modules.get("torch.fx._symbolic_trace")
    if hasattr(tracing, "_get_is_fx_tracing"):  # from torch 2.14
        return bool(tracing._get_is_fx_tracing())  # type: ignore[union-attr]
    return bool(getattr(tracing, "_is_fx_tracing_flag", False))


def is_compiler_loaded() -> bool:
    """Whether torch's compiler was imported. Without it, nothing has been compiled."""
    return "torch._dynamo" in sys.modules


def unwrapped_values(x: Tensor) -> Any:
    """Return `x.tolist()`, even inside a `torch.func` transform. Under `vmap`, return None."""
    if not has_func_transform():
        # A fake tensor names a real device, but like a meta tensor it holds no values.
        return None if x.untyped_storage().device.type == "meta" else x.tolist()
    while _find("_C:_functorch.is_functorch_wrapped_tensor")(x):
        if is_batched_by_vmap(x):
            return None
        x = _find("_C:_functorch.get_unwrapped")(x)
    with _find("_C:_DisableFuncTorch")():  # torch 2.6 would wrap the tensor again
        return x.tolist()


_NEEDS_NEWER_TORCH = (
    "rfpad needs torch 2.13 or later to compile an op, a call with lengths, or a padding that "
    "torch.nn lacks. Upgrade torch, or pass fullgraph=False to torch.compile and strict=False to "
    "torch.export."
)


def call_outside_graph(
    function: Callable[..., Any], *args: Any, reason: str = _NEEDS_NEWER_TORCH
) -> Any:
    """From compiled code, run a function eagerly. Where the graph must be whole, this raises."""
    from torch._dynamo.comptime import comptime

    comptime(lambda code: code.graph_break(code.get_local("reason").as_python_constant()))
    assert reason  # The compiler drops a variable that has no later use.
    return torch.compiler.disable(function)(*args)


# Modules and their hooks.

BatchNorm = _find("nn.modules.batchnorm:_BatchNorm", LENGTHS)
InstanceNorm = _find("nn.modules.instancenorm:_InstanceNorm", LENGTHS)
NormWithStatistics = _find("nn.modules.batchnorm:_NormBase", LENGTHS)
WINDOW_LAYERS = tuple(
    _find(f"nn.modules.{module}:{name}", LENGTHS)
    for module, names in {
        "conv": "_ConvNd",
        "pooling": "_MaxPoolNd _AvgPoolNd _LPPoolNd _AdaptiveMaxPoolNd _AdaptiveAvgPoolNd",
        "padding": "_CircularPadNd _ConstantPadNd _ReflectionPadNd _ReplicationPadNd",
    }.items()
    for name in names.split()
)
"""The base classes of torch.nn's convs, pools and padding layers."""
CONV_METHODS = ("_conv_forward", "_output_padding")
"""The methods other than `forward` through which a subclass can change what a conv computes."""
_HOOK_TABLES = """_forward_pre_hooks_with_kwargs _forward_hooks_with_kwargs _backward_hooks
    _forward_hooks_always_called _backward_pre_hooks _get_backward_hooks _get_backward_pre_hooks"""
_GLOBAL_HOOK_TABLES = """_global_forward_hooks _global_forward_pre_hooks _global_backward_hooks
    _global_forward_hooks_with_kwargs _global_forward_hooks_always_called
    _global_backward_pre_hooks"""
_lazy_hook = _find("nn.modules.lazy:LazyModuleMixin._infer_parameters", LENGTHS)
_WEIGHT_HOOKS = tuple(
    _find(f"nn.utils.{name}", LENGTHS)
    for name in ("weight_norm:WeightNorm", "spectral_norm:SpectralNorm", "prune:BasePruningMethod")
)


class Hook(NamedTuple):
    """A hook that runs before or after a module's `forward`."""

    function: Callable[..., Any]
    takes_keywords: bool
    runs_after_errors: bool = False


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward hook or a forward pre-hook of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: nn.Module, ignored_global_pre_hooks: int = 0) -> bool:
    """Whether a call of the module runs any hook: its own or a global one, in either direction."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or len(torch_module._global_forward_pre_hooks) > ignored_global_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def hooks_before(module: nn.Module) -> list[Hook]:
    """Return the forward pre-hooks that a call of the module runs, in torch's order."""
    hooks = (*torch_module._global_forward_pre_hooks.items(), *module._forward_pre_hooks.items())
    return [Hook(hook, key in module._forward_pre_hooks_with_kwargs) for key, hook in hooks]


def hooks_after(module: nn.Module) -> list[Hook]:
    """Return the forward hooks that a call of the module runs, in torch's order."""
    hooks = (*torch_module._global_forward_hooks.items(), *module._forward_hooks.items())
    named = {*module._forward_hooks_with_kwargs, *torch_module._global_forward_hooks_with_kwargs}
    always = {
        *module._forward_hooks_always_called,
        *torch_module._global_forward_hooks_always_called,
    }
    return [Hook(hook, key in named, key in always) for key, hook in hooks]


def backward_hooks(module: nn.Module) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the full backward hooks, those of `register_backward_hook`, and the pre-hooks."""
    return *module._get_backward_hooks(), module._get_backward_pre_hooks()


def initializes_lazily(hook: Any) -> bool:
    """Whether a pre-hook is the one with which a lazy module makes its weights."""
    return getattr(hook, "__func__", None) is _lazy_hook


def computes_weight(hook: Any) -> bool:
    """Whether a pre-hook is that of `weight_norm`, `spectral_norm` or pruning."""
    return isinstance(hook, _WEIGHT_HOOKS)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the live table of a module's own parameters."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the live table of a module's own buffers."""
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of a module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def owner_of_script(method: Any) -> Any:
    """Return a module that shares its weights with the owner of a TorchScript method."""
    return _find("jit._recursive:wrap_cpp_module")(method.owner)


def own_children(module: Any) -> dict[str, Any]:
    """Return the live table of a module's submodules. Any other object has none."""
    return getattr(module, "__dict__", {}).get("_modules", {})  # type: ignore[no-any-return]


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's plain attributes, parameters and buffers, without looking any up."""
    return {**vars(module), **module._parameters, **module._buffers}


CALL_WITH_HOOKS = "_call_impl"
"""The method that runs a module's hooks and its `forward`. torch looks it up on the module."""
REPLICATE = "_replicate_for_data_parallel"
"""The method of a module with which `DataParallel` makes its copy for a device."""


def compiled_original(module: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` has wrapped in this one, or None."""
    return own_children(module).get("_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    """Whether a module came from `torch.compile`, or its own `compile` was called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def built_padding(conv: Any) -> tuple[tuple[int, int], ...]:
    """Return the padding of each axis that a stock conv applies in any mode but "zeros"."""
    cells = conv._reversed_padding_repeated_twice
    return tuple(zip(cells[-2::-2], cells[::-2], strict=True))


def set_built_padding(conv: Any, padding: tuple[tuple[int, int], ...]) -> None:
    """Set what `built_padding` returns."""
    conv._reversed_padding_repeated_twice = [cells for pair in padding[::-1] for cells in pair]


# Distributed training.


def is_sharded(module: nn.Module) -> bool:
    """Whether a module is under `fully_shard` or `FullyShardedDataParallel`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Without it, nothing has been sharded.
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def checkpoint_key(model: nn.Module, key: str) -> str:
    """Return a state dict's key as distributed checkpoints spell it, without wrappers' names."""
    (spelt,) = _find("distributed.checkpoint.state_dict:_get_fqns")(model, key)
    return str(spelt)


def store_of(group: Any) -> Any:
    """Return the key-value store of a process group, or None."""
    return _find("distributed.distributed_c10d:_get_process_group_store")(group)


def after_first_collective(wrapper: DistributedDataParallel, action: Callable[[], None]) -> None:
    """Run an action while the wrapper is being built, once its ranks have compared their shapes."""

    def act_then_go_on(*args: Any, **kwargs: Any) -> None:
        del vars(wrapper)["_ddp_init_helper"]
        action()
        wrapper._ddp_init_helper(*args, **kwargs)

    if not hasattr(wrapper, "_ddp_init_helper"):
        raise changed("Comparing the behaviors of all ranks", "_ddp_init_helper is gone")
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


# What `rfpad.torch.with_lengths` needs to trace a model.

DispatchMode: Any = _find("utils._python_dispatch:TorchDispatchMode", WITH_LENGTHS)
NO_TORCH_FUNCTION = _find("_C:_disabled_torch_function_impl", WITH_LENGTHS)
flatten = _find("utils._pytree:tree_flatten", WITH_LENGTHS)
unflatten = _find("utils._pytree:tree_unflatten", WITH_LENGTHS)
map_only = _find("utils._pytree:tree_map_only", WITH_LENGTHS)
assert_in_graph = _find(":_assert_async", LENGTHS, WITH_LENGTHS)
assume = _find(":_check", WITH_LENGTHS)
"""States a condition on sizes, without branching on it."""
make_wrapper_subclass = _find(":Tensor._make_wrapper_subclass", LENGTHS, WITH_LENGTHS)
_Key = _find("_C:DispatchKey", WITH_LENGTHS)
_KeySet = _find("_C:DispatchKeySet", WITH_LENGTHS)
_without_keys = _find("_C:_ExcludeDispatchKeyGuard", WITH_LENGTHS)
_has_kernel = _find("_C:_dispatch_has_kernel_for_dispatch_key", WITH_LENGTHS)


def schema(op: Any) -> Any:
    """Return the declared arguments of an ATen op."""
    return op._schema


def decomposition(op: Any) -> Callable[..., Any] | None:
    """Return torch's own definition of an ATen op by other ops, if it is defined in that way."""
    key = _Key.CompositeImplicitAutograd
    if _has_kernel(op.name(), key):
        return functools.partial(op._op_dk, key)
    return None


def tensor_without_data(kind: Any, sizes: Sequence[Any], dtype: Any, device: Any) -> Any:
    """Return a tensor of a subclass whose questions about strides reach the dispatch mode."""
    return make_wrapper_subclass(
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
    skipped = _KeySet(_Key.ADInplaceOrView)
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
        skipped |= _KeySet(getattr(_Key, name))
    return _without_keys(skipped)


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Hide a block from `torch.export` and from other function and dispatch modes."""
    stack = [pop_function_mode() for _ in range(count_function_modes())]
    try:
        with _no_dispatch_modes():
            yield
    finally:
        for mode in reversed(stack):
            push_function_mode(mode)


class _TrueInThisThread(threading.local):
    """`is_compiling()` returns this very object, and its callers compute with it as with a bool."""

    is_set = False

    def __bool__(self) -> bool:
        return self.is_set

    def __or__(self, other: Any) -> Any:
        return self.is_set | other

    def __and__(self, other: Any) -> Any:
        return self.is_set & other

    def __eq__(self, other: Any) -> Any:
        return self.is_set == other

    def __hash__(self) -> int:
        return hash(self.is_set)

    __ror__, __rand__ = __or__, __and__


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true in this thread, so that models read no data.

    Only one thread at a time may be in this block.
    """
    compiler: Any = torch.compiler
    if not hasattr(compiler, "_is_compiling_flag"):  # Newer releases have a flag for each thread.
        with _find("compiler:_compile_session_context")():
            yield
        return
    before, flag = compiler._is_compiling_flag, _TrueInThisThread()
    compiler._is_compiling_flag, flag.is_set = before or flag, True
    try:
        yield
    finally:
        flag.is_set = False
        if compiler._is_compiling_flag is flag:
            compiler._is_compiling_flag = before


def is_in_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def is_exporting() -> bool:
    """Whether an exporter is tracing. torch 2.6 takes a strict export for `torch.compile`."""
    if hasattr(torch.compiler, "is_exporting"):
        return bool(torch.compiler.is_exporting() or is_jit_tracing())
    return not torch.compiler.is_dynamo_compiling()


def compile_again_unless(holds: Any) -> None:
    """Make the graph that is being compiled valid only while `holds()` is true."""

    def add_guard(builder: Any, guard: Any) -> None:
        add, text = builder.guard_manager.root.add_lambda_guard, ["rfpad: the model is unchanged"]
        try:
            add(lambda _: holds(), text, None)
        except TypeError:  # Older releases take no stack.
            add(lambda _: holds(), text)

    source = _find("_dynamo.source:GlobalStateSource")()
    _find("_dynamo.guards:install_guard")(source.make_guard(add_guard))


def global_forward_hooks() -> list[dict[int, Any]]:
    """Return the live tables of the hooks that run before and after every module's `forward`."""
    return [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]


def is_machinery(kind: type) -> bool:
    """Whether objects of a class are parts of torch with caches of their own, as its ops are."""
    return str(kind.__module__).startswith("torch._") and not issubclass(kind, nn.Module)


def weight_caches(module: nn.Module) -> list[Any]:
    """Return the lists in which a recurrent layer keeps its weights. Each call refreshes them."""
    return [value for name, value in vars(module).items() if name.startswith("_flat_weight")]


# What `rfpad.torch.lengths` needs of ops and tensors.

OpOverload = _find("_ops:OpOverload", LENGTHS)
OpOverloadPacket = _find("_ops:OpOverloadPacket", LENGTHS)
leaves = _find("utils._pytree:tree_leaves", LENGTHS)
is_fake = _find("_subclasses.fake_tensor:is_fake", LENGTHS)
"""Whether a tensor is one of those without data that a compiler traces with."""
pack_padded = _find(":_pack_padded_sequence", LENGTHS)
pad_packed = _find(":_pad_packed_sequence", LENGTHS)

# Functions that torch's own Python code calls on a model's tensors, so they need rules.
BASE, IS_ALL_TRUE, IS_ANY_TRUE = Tensor._base, torch._is_all_true, torch._is_any_true


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def version_of(tensor: Tensor) -> int:
    """Return a number that grows with each write to the tensor's memory."""
    return tensor._version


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


# Activation checkpointing.

CHECKPOINT_ERRORS = tuple(
    _find(f"utils.checkpoint:{name}", LENGTHS)
    for name in ("_StopRecomputationError", "CheckpointError")
)
"""With the first of these, a checkpoint ends its second run early."""


class Checkpoint(NamedTuple):
    """A call of `checkpoint` with `use_reentrant=False`, before its function runs."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Steer = Callable[[Checkpoint], Checkpoint | None]
"""Gives what torch is to repeat in the backward pass, or None to switch the checkpoint off."""


def checkpoint_patch(steer: Steer) -> tuple[str, Callable[[Any], Any]] | None:
    """Return a name in `torch.utils.checkpoint`, and what wraps it so that `steer` sees each call.

    The result is None if `checkpoint` no longer calls a function that rfpad knows.
    """
    from torch.utils import checkpoint

    def with_packed_arguments(original: Any) -> Any:
        def start(function: Any, args: Any, kwargs: Any, **settings: Any) -> Any:
            repeated = steer(Checkpoint(function, args, kwargs))
            return _one_step() if repeated is None else original(*repeated, **settings)

        return start

    def with_settings_first(original: Any) -> Any:
        count = original.__code__.co_argcount - 1  # the settings, which differ between releases

        def start(function: Any, /, *rest: Any, **kwargs: Any) -> Any:
            repeated = steer(Checkpoint(function, rest[count:], kwargs))
            if repeated is None:
                return _one_step()
            return original(repeated.function, *rest[:count], *repeated.args, **repeated.kwargs)

        return start

    caller = inspect.unwrap(getattr(checkpoint, "_checkpoint_impl", checkpoint.checkpoint))
    for name, wrap in {
        "_checkpoint_without_reentrant_generator_impl": with_packed_arguments,  # from torch 2.14
        "_checkpoint_without_reentrant_generator": with_settings_first,
    }.items():
        if name in caller.__code__.co_names and hasattr(checkpoint, name):
            return name, wrap
    return None


def _one_step() -> Iterator[None]:
    yield
