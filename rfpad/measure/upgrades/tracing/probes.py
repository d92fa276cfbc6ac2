"""The probes that make a process a side of the upgrade, try pins in it, and trace it."""

import ast
import builtins
import contextlib
import os
import runpy
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rfpad.runs import Process
from rfpad.runs.events import listening

LAUNCHER = str(Path(__file__).with_name("launcher.py"))

_PLACES = ("data", "purelib", "platlib", "stdlib")
_NEVER_USERS = ("rfpad", "behavior_versions", "rfpad_numpy", "rfpad_torch", "rfpad_tensorflow")


def install_side(process: Process, settings: dict[str, list[str]]) -> None:
    """Hide the `removed` files, and look in the `spare` folders for what is nowhere else.

    A real upgrade deletes the old release. So a module that only the old release has must not be
    found behind the side's folder. At its end, the process reports what it has imported, where
    the modules of the upgraded `packages` came from, and which of the environment's data it opened.
    """
    removed, spare = set(settings["removed"]), settings["spare"]

    class Finder(PathFinder):
        @classmethod
        def find_spec(
            cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path, target)
            if spec is not None and spec.origin in removed:
                return _find_aside(name, spec, settings["folders"])
            if spec is None and name in settings["spare_modules"]:
                process.send("spare", name)
                return PathFinder.find_spec(name, spare)
            return spec

    def send_imports() -> None:  # A package whose import has failed leaves its submodules there.
        process.send("imported", sorted({name.partition(".")[0] for name in sys.modules} | tried))
        process.send("origins", dict(_origins(settings["packages"])))
        process.send("data", sorted(opened))

    def on_open(path: object, *_: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            file = os.path.abspath(os.fsdecode(path))
            if file.startswith(data) and not file.startswith(code):
                opened.add(file)

    tried, opened = set[str](), set[str]()
    data, *libraries = (sysconfig.get_path(kind) + os.sep for kind in _PLACES)
    code = tuple(libraries)
    process.undo.enter_context(listening({"import": lambda name, *_: tried.add(name)}))
    process.undo.enter_context(listening({"open": on_open}))
    process.at_end(send_imports)
    if sys.dont_write_bytecode and settings["folders"]:
        _keep_bytecode(tuple(settings["folders"]))
    if removed or spare:
        sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    for folder in settings["folders"]:
        _read_path_files(folder)


def _read_path_files(folder: str) -> None:
    """Python reads `.pth` files only in its own folders. What these add goes first too."""
    before = set(sys.path)
    site.addsitedir(folder)
    sys.path.sort(key=lambda entry: entry in before)


def _find_aside(name: str, removed: ModuleSpec, folders: Sequence[str]) -> ModuleSpec | None:
    """In a namespace package, the environment's module can come before the side's."""
    parents = name.split(".")[:-1]
    spec = PathFinder.find_spec(name, [os.path.join(folder, *parents) for folder in folders])
    if spec is not None and spec.loader is None:  # Other packages may have modules there too.
        portions = spec.submodule_search_locations, removed.submodule_search_locations
        spec.submodule_search_locations = [path for paths in portions for path in paths or ()]
    return spec


def _origins(packages: Collection[str]) -> Iterator[tuple[str, str]]:
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in packages:
            with contextlib.suppress(AttributeError):  # `getattr` would load a lazy module
                spec = object.__getattribute__(module, "__spec__")
                if spec.name == name and spec.has_location:
                    yield name, os.path.abspath(spec.origin)


def _keep_bytecode(folders: tuple[str, ...]) -> None:
    """A side is installed uncompiled. Without this, each run would compile it anew."""
    get_code = SourceFileLoader.get_code

    def on_import(loader: SourceFileLoader, module: str) -> CodeType | None:
        before = sys.dont_write_bytecode
        sys.dont_write_bytecode = before and not loader.path.startswith(folders)
        try:
            return get_code(loader, module)
        finally:
            sys.dont_write_bytecode = before

    setattr(SourceFileLoader, "get_code", on_import)  # noqa: B010


def install_pins(process: Process, sources: dict[str, str]) -> None:
    """Run these files from other text."""

    def code_of(file: str, module: str) -> CodeType | None:
        text = sources.get(file)
        return None if text is None else compile(text, file, "exec", dont_inherit=True)

    _replace_code(code_of)


def install_tracer(process: Process, settings: dict[str, Any]) -> None:
    """Trace the user's code, which is what lies in the `roots` but not in the `libraries`."""
    from rfpad.measure.upgrades.tracing.rewriting import TRACER, instrument
    from rfpad.measure.upgrades.tracing.tracer import Tracer

    packages, inside = set(settings["packages"]), set(map(tuple, settings["inside"]))
    stdout = str(process.folder / "stdout")
    tracer = Tracer(packages, inside, settings["ignored"], stdout, is_worker=not process.is_main)
    libraries = [*settings["libraries"], sysconfig.get_path("stdlib")]

    def code_of(file: str, module: str) -> CodeType | None:
        path = Path(file)
        if module != "__main__" and (
            module.partition(".")[0] in (*packages, *_NEVER_USERS)
            or {"site-packages", "dist-packages"} & set(path.parts)
            or any(map(path.is_relative_to, libraries))
            or not any(map(path.is_relative_to, settings["roots"]))
        ):
            return None
        keywords: dict[int, dict[str, str]] = {}
        for pinned_file, node, keyword, value in settings["pins"]:
            if pinned_file == file:
                keywords.setdefault(node, {})[keyword] = value
        tree = instrument(ast.parse(path.read_bytes(), file), file, tracer.register, keywords)
        return compile(tree, file, "exec", dont_inherit=True)

    vars(builtins)[TRACER] = tracer
    _replace_code(code_of)
    process.after_fork(tracer.become_worker)
    process.at_end(lambda: process.send("trace", tracer.finish()))


def launch(namespace: dict[str, Any]) -> None:
    """Turn the launcher's module into the script's, and run that."""
    del sys.argv[0]
    file = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    loader = SourceFileLoader("__main__", file)
    namespace.update(__file__=file, __loader__=loader, __doc__=None)
    exec(loader.get_code("__main__") or "", namespace)


def _replace_code(code_of: Callable[[str, str], CodeType | None]) -> None:
    """Let `code_of(file, module)` supply code, past the bytecode files, which stay as they are."""
    get_code = SourceFileLoader.get_code

    def on_import(loader: SourceFileLoader, module: str) -> CodeType | None:
        file = os.path.abspath(loader.path)
        if (code := code_of(file, module)) is None and module == "__main__":
            return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        return code or get_code(loader, module)

    def on_spawn(source: bytes, file: str, mode: str) -> Any:
        code = code_of(os.path.abspath(file), "__main__")
        return code or compile(source, file, mode, dont_inherit=True)

    setattr(SourceFileLoader, "get_code", on_import)  # noqa: B010
    vars(runpy)["compile"] = on_spawn  # a spawned worker runs the script again through runpy
