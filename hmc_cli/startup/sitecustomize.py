"""Under `hmc-hf run`, Python imports this as it starts. It imports hmc_hf only when a model is first loaded.

A program may set variables before it imports torch, and most processes that it starts load no model.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

#: For each module: a class, its method, and what `hmc_hf._transformers_loader` has in its place.
_METHODS = {
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained", "load"),
    "transformers.quantizers.auto": ("AutoQuantizationConfig", "from_dict", "read_settings"),
}


def _import_at_first_call(module: ModuleType) -> None:
    owner, name, ours = _METHODS[module.__name__]
    stock = vars(getattr(module, owner))[name].__func__

    @functools.wraps(stock)
    def method(cls: Any, *args: object, **kwargs: object) -> Any:
        try:
            from hmc_hf import _transformers_loader
        except ImportError as error:
            print(
                f"hmc-hf run: {sys.executable} cannot import hmc_hf to patch with: {error}", file=sys.stderr
            )
            return stock(cls, *args, **kwargs)
        return getattr(_transformers_loader, ours)(stock, cls, *args, **kwargs)

    setattr(getattr(module, owner), name, classmethod(method))


class _Finder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in _METHODS:
            return None
        others = (one for one in sys.meta_path if type(one).__qualname__ != "_Finder")
        spec: Any = next(filter(None, (one.find_spec(name, *_) for one in others)), None)  # type: ignore[arg-type]
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _import_at_first_call(module)

            spec.loader.exec_module = exec_module
        return spec


def _run_hidden_sitecustomize() -> None:
    """The one that Python would have imported in this one's place."""
    rest = [path for path in sys.path if Path(path) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", rest)) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()
