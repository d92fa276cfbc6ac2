"""Finding what looks like a conv or a pool in the parts of a config that are not read."""

import re
from collections.abc import Sequence

from behavior_versions.config import Array, Document, Table, Tagged, containers

_KIND_KEY = re.compile(
    r"_*(?:op|operator|operation|kind|class|cls|layer|module|target|type)(?:_?(?:name|type))?_*",
    re.I,
)
"""Keys whose value says what kind of layer a table is."""
_LAYER_NAME = re.compile(r"conv(?!e[nrxy])|(?<!thread)(?<!process)pool", re.I)
_KERNEL_KEY = re.compile(r"(?:kernel|filter|pool|k)_?(?:size|shape)s?|kernels?", re.I)
_WHOLE_LAYER_NAME = re.compile(
    r"(?:\w+\.)*(?:[a-z]+_?)?(?:conv(?:olution)?(?:_?transposed?)?|(?:max|avg|average|mean)_?pool"
    r"(?:ing)?)_?(?:[123]d|\d+x\d+)?\d*",
    re.I,
)
"""A text that is nothing but a kind of layer, such as `conv2d` or `nn.MaxPool1d`."""
_KERNEL_SIZE_KEY = re.compile(r"(?:.*_)?kernel(?:s|_?(?:size|shape)s?)?", re.I)
_LONGEST_LAYER_NAME = 80
_WINDOW_KEY = re.compile(r"strides?|pads?|padding|dilations?|dilation_rate", re.I)


def stray_layer_lines(document: Document, listed: Sequence[Table]) -> list[int]:
    """Return the lines of the layers that a config describes outside its list of layers."""
    # Comparing positions also passes over the YAML anchors that the listed layers merge in.
    read = {location.key for table in listed for location in table.locations.values()}
    names = [table.get("name") for table in listed]  # other keys may refer to a listed layer
    offsets = []
    for container in containers([document.root]):
        if isinstance(container, Table):
            keys = _layer_keys(container, read, names)
            header = container.opening if container.opening and container.opening.header else None
            offsets += [(header or container.locations[key]).key for key in keys]
        elif isinstance(container, Array):
            items = zip(container, container.starts, strict=True)
            offsets += [start for item, start in items if _is_layer(item, names)]
    return [document.line(offset) for offset in offsets]


def _unread(table: Table, read: set[int]) -> dict[str, object]:
    return {key: value for key, value in table.items() if table.locations[key].key not in read}


def _layer_keys(table: Table, read: set[int], names: list[object]) -> list[str]:
    """The keys of one table that show it to be a layer, or to hold one."""
    unread = _unread(table, read)
    if _names_a_layer(table.tag):
        return list(unread)
    has_window = any(_WINDOW_KEY.fullmatch(key) for key in unread)
    if _has_geometry(table, read) and any(
        table.locations[key].merged for key in table if key not in unread
    ):
        return list(unread)  # it merges in a listed layer, and changes its window
    return [
        key
        for key, value in unread.items()
        if (_KIND_KEY.fullmatch(key) and isinstance(value, str) and _names_a_layer(value))
        or (has_window and _KERNEL_KEY.fullmatch(key))
        or (_LAYER_NAME.search(key) and _has_geometry(value, read))
        or _is_layer(value, names)
        or (_is_size(value) and (_KERNEL_SIZE_KEY.fullmatch(key) or _is_layer(key, names)))
    ]


def _names_a_layer(text: str) -> bool:
    return _LAYER_NAME.search(text.rpartition(".")[2]) is not None


def _has_geometry(value: object, read: set[int]) -> bool:
    keys = _unread(value, read) if isinstance(value, Table) else ()
    return any(_KERNEL_KEY.fullmatch(key) or _WINDOW_KEY.fullmatch(key) for key in keys)


def _is_layer(value: object, names: list[object]) -> bool:
    if isinstance(value, str) and len(value) <= _LONGEST_LAYER_NAME:
        return _WHOLE_LAYER_NAME.fullmatch(value) is not None and value not in names
    return isinstance(value, Tagged) and _names_a_layer(value.tag)


def _is_size(value: object) -> bool:
    """Whether a value is a whole number, a list, or a tuple as SpeechBrain writes it."""
    is_tuple = isinstance(value, str) and value.startswith("(")
    return is_tuple or type(value) is int or isinstance(value, list)
