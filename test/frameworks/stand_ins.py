"""Loads a few of a framework's files, unedited, and stands in for the rest of it."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path


class Missing(type):
    """A name with no stand-in. It may be imported or be in an annotation, but not be used."""

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} has no stand-in")

    __bool__ = __call__


class Finder:
    def __init__(self, files, stand_ins):
        folder = Path(os.environ["FRAMEWORKS_DIR"])
        self.files = {file.removesuffix(".py").replace("/", "."): folder / file for file in files}
        self.stand_ins = stand_ins
        self.packages = {name.partition(".")[0] for name in (*self.files, *stand_ins)}

    def find_spec(self, name, path=None, target=None):
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name])
        if name.partition(".")[0] in self.packages:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def find(attribute):
            name = f"{module.__name__}.{attribute}"
            if attribute.startswith("__"):
                raise AttributeError(name)
            if name in self.files or name in self.stand_ins:
                return importlib.import_module(name)
            return Missing(name, (), {})

        vars(module).update(self.stand_ins.get(module.__name__, {}), __getattr__=find)


def load(files, stand_ins):
    """Returns the modules of `files`, which are below $FRAMEWORKS_DIR. `stand_ins` gives the
    contents of other modules, by their names."""
    finder = Finder(files, stand_ins)
    sys.meta_path.insert(0, finder)
    try:
        # Adapters import within functions too, when the finder is gone.
        for name in stand_ins:
            importlib.import_module(name)
        return [importlib.import_module(name) for name in finder.files]
    finally:
        sys.meta_path.remove(finder)


def returns(value):
    return lambda *_, **__: value
