"""A submodule with lengths of its own, inside a model that is being followed."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from rfpad import given_lengths
from rfpad.torch.ragged import trees
from rfpad.torch.ragged.calls.whole_call import WholeCall
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.padding import to_user
from rfpad.torch.ragged.values.shapes import lengths_along, ragged_axes
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences

FindLengths = Callable[[Any, dict[str, Any]], NDArray[Any] | None]


def read_lengths(n: Any) -> NDArray[Any]:
    """`n` on the host. A model may compute it from tensors that are being followed."""
    with watched_by(None):
        if THREAD.run is None and type(n) is Sequences:
            n = to_user(n)[0]
        elif type(n) is list and len(n) == 1 and type(n[0]) in SIZE_TYPES:
            n = list(n[0].values)
        return given_lengths.read(n)


def run_inside(
    scope: Any, forward: Callable[..., Any], find: FindLengths, arguments: Any, source: str = ""
) -> Any:
    """Call the submodule on arguments that have its own lengths, which `find` gives."""
    running = THREAD.run or THREAD.call
    if THREAD.run is not None and THREAD.run.is_stock:
        return forward(*arguments[0], **arguments[1])
    running.scopes.append(scope)
    try:
        whole = WholeCall(list(running.scopes), forward, scope.options, source)
        if THREAD.run is not None:
            args, kwargs = _cropped(whole, find(*arguments), arguments)
        else:
            with watched_by(None):
                args, kwargs = _followed(whole, find, arguments)
        return forward(*args, **kwargs)
    finally:
        running.scopes.pop()


def _followed(whole: WholeCall, find: FindLengths, arguments: Any) -> Any:
    """The arguments as followed tensors with the submodule's lengths."""
    batch = THREAD.batch
    assert batch is not None
    given = [x for x in trees.tensors_in(arguments) if type(x) is Sequences and x.batch_axis]
    padded = {id(tensor): to_user(tensor)[0] for tensor in given}
    plain = trees.replace_parts(arguments, padded)
    if (n := find(*plain)) is None:
        return arguments
    splitter = whole.take_apart(n, *plain)
    if len(n) != batch.count:
        raise LengthsError(
            f"{batch.place()} has lengths for {len(n)} sequences, but the model around it has "
            f"{batch.count}. Call that submodule on its own."
        )
    shape = next((x.extents for x in given if padded[id(x)] is splitter.arguments.input), ())
    known = {axis: lengths_along(shape[axis], batch.count) for axis in ragged_axes(shape)}
    wanted = dict(zip(splitter.ragged.axes, splitter.ragged.columns(), strict=True))
    if known == wanted:
        return arguments
    if set(known) - set(wanted):
        batch.diverge("it gives a submodule lengths for other axes")
    return splitter.arguments.replaced(splitter.followed(batch))


def _cropped(whole: WholeCall, n: NDArray[Any] | None, arguments: Any) -> Any:
    """The arguments of the sequence that is running alone, cropped to the submodule's lengths."""
    if n is None:
        return arguments
    if len(n) != THREAD.run.copies:
        raise LengthsError(
            "a submodule with lengths of its own got several sequences, in a part of the model "
            "that runs once per sequence. Call that submodule on its own."
        )
    return whole.take_apart(n, *arguments).alone(range(len(n)))
