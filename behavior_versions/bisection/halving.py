"""Finding, in few runs, the names that are needed to keep a result."""

from collections.abc import Callable, Iterator, Sequence

_FEW = 6
"""Up to this many suspects, trying each one takes about as few runs as halving."""


def minimal(names: Sequence[str], differs: Callable[[list[str]], bool]) -> list[str]:
    """Find names that keep a result, and of which none can be left out.

    Args:
        names: Together they keep the result. Earlier ones are dropped first.
        differs: Whether the result is lost with only some of the names. It should cache its runs.

    Returns:
        The names that are needed, in their order.

    Example:
        >>> minimal(["a", "b", "c"], lambda names: "b" not in names)
        ['b']
    """
    return without_spare([name for name, _ in needed(names, differs)], differs)


def needed(
    names: Sequence[str], differs: Callable[[list[str]], bool]
) -> Iterator[tuple[str, list[str]]]:
    """Drop names from the front for as long as `differs` stays false for those that remain.

    Yields each name that cannot be dropped, with the names that remained when that showed.
    """
    kept: list[str] = []
    start, step = 0, len(names) if len(names) > _FEW else 1
    while start < len(names):
        end = min(start + step, len(names))
        if not differs([*kept, *names[end:]]):
            start, step = end, step * 2 if len(names) > _FEW else 1
            continue
        while end - start > 1:
            middle = (start + end) // 2
            start, end = (start, middle) if differs([*kept, *names[middle:]]) else (middle, end)
        if not start and differs(list(names)):  # no name is to blame
            return
        yield names[start], [*kept, *names[end:]]
        kept.append(names[start])
        start = end
        if len(kept) > 2:  # many names are needed, so expect the next one as near as the others
            step = max(1, start // len(kept) - 1)


def without_spare(names: list[str], differs: Callable[[list[str]], bool]) -> list[str]:
    """Drop single names until `differs` is true without any one of those that remain."""
    for name in names:
        fewer = [other for other in names if other != name]
        if not differs(fewer):
            return without_spare(fewer, differs)
    return names
