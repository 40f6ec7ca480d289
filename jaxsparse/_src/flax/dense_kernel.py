"""What model code gets when it reads the `kernel` of a sparse NNX layer."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

# Layers that share their variables share a view too, so `a.kernel is b.kernel` tells whether they are tied.
_VIEWS: weakref.WeakValueDictionary[tuple[int, ...], "DenseKernel"] = weakref.WeakValueDictionary()


class DenseKernel:
    """A read-only view of a sparse layer's kernel, which reads like the `nnx.Param` of the dense layer."""

    layer: Any

    __array_ufunc__ = None  # makes NumPy's operators defer to ours

    @classmethod
    def of(cls, layer: Any) -> "DenseKernel":
        view = object.__new__(cls)
        vars(view)["layer"] = layer
        return _VIEWS.setdefault(tuple(map(id, layer._variables())), view)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layer.matrix.weight_shape

    @property
    def dtype(self) -> Any:
        return self.layer.matrix.dtype

    def get_value(self) -> jax.Array:
        return self.layer.matrix.to_dense().reshape(self.shape)

    value = property(get_value)
    __jax_array__ = get_raw_value = get_value

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.get_value(), *args, **kwargs)

    def __getitem__(self, index: Any) -> jax.Array:
        return self.get_value()[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter(self.get_value())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(f"the kernel of a sparse layer has no attribute {name!r}. See layer.matrix.")
        return getattr(self.get_value(), name)

    def set_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"the kernel of a {type(self.layer).__name__} reads as a dense array, and cannot be written. Set "
            "layer.matrix, for example to jaxsparse.sparsify_like(dense, layer.matrix)."
        )

    __setitem__ = __setattr__ = set_raw_value = set_value

    def __repr__(self) -> str:
        return f"DenseKernel({self.layer.matrix})"


def _forwarded(fn: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: DenseKernel, *others: Any) -> Any:
        operands = [each.get_value() if isinstance(each, DenseKernel) else each for each in (self, *others)]
        return fn(*operands[:: -1 if reflected else 1])

    return method


for _name in "add", "sub", "mul", "truediv", "matmul", "pow":
    setattr(DenseKernel, f"__{_name}__", _forwarded(getattr(operator, _name)))
    setattr(DenseKernel, f"__r{_name}__", _forwarded(getattr(operator, _name), reflected=True))
for _name in "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge":
    setattr(DenseKernel, f"__{_name}__", _forwarded(getattr(operator, _name)))
