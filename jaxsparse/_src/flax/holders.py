"""NNX modules that keep a matrix as one variable for each of its leaves, so that only its values train."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
from flax import nnx

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax.annotations import dense_metadata, leaf_metadata, unsharded
from jaxsparse._src.flax.variables import Pattern
from jaxsparse._src.ops.trees import is_fixed, merge, split


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


class MatrixHolder(nnx.Module):
    """Has the stored values at `kernel`, and the rest at `pattern`. A quantised matrix is wholly at `pattern`."""

    def _hold(self, matrix: SparseMatrix, metadata: Mapping[str, Any], kind: type = nnx.Param) -> None:
        """Makes the variables, given the metadata and the class that a dense kernel's would have."""
        leaves, structure = jax.tree.flatten(matrix)
        kinds = [Pattern if i or is_fixed(matrix) else kind for i in range(len(leaves))]
        each = zip(kinds, leaves, leaf_metadata(metadata, matrix), strict=True)
        values, fixed = split(jax.tree.unflatten(structure, [kind(leaf, **own) for kind, leaf, own in each]))
        self.kernel = nnx.data(values)
        self.pattern: Any = nnx.data(fixed)

    @property
    def _stored(self) -> Any:
        """The `nnx.Param` of the stored values, or None if the matrix is quantised."""
        return vars(self)["kernel"]

    def _matrix(self) -> Any:
        parts = jax.tree.map(
            lambda variable: variable.get_value(), (self._stored, self.pattern), is_leaf=_is_variable
        )
        return merge(*parts)

    matrix = property(_matrix)

    def _store(self, matrix: SparseMatrix) -> None:
        """Keeps the variables. The matrix may have another capacity than the last, or other panels."""
        old = self.matrix
        alike = matrix._with_pattern(matrix.pattern.standing_for(old.pattern))
        structure: Any = jax.tree.structure(split(alike)[1])
        if structure != jax.tree.structure(split(old)[1]):
            metadata = self._dense_metadata()
            vars(self)["pattern"] = structure.unflatten(jax.tree.leaves(self.pattern, _is_variable))
            for variable, own in zip(self._variables(), leaf_metadata(metadata, matrix), strict=True):
                variable.set_metadata(variable.get_metadata() | own)
        for variable, leaf in zip(self._variables(), jax.tree.leaves(matrix), strict=True):
            variable.set_value(leaf)

    def _variables(self) -> list[Any]:
        """Returns one variable for each leaf of `matrix`."""
        return jax.tree.leaves((self._stored, self.pattern), is_leaf=_is_variable)

    def _dense_metadata(self) -> dict[str, Any]:
        return dense_metadata(self._variables()[0].get_metadata(), self.matrix)


class SparseParam(MatrixHolder):
    """Takes the place of an `nnx.Param` that a model's own code multiplies by, so that model needs `rewrite`.

    Its `matrix` is the weight. As in a sparse layer, its state has an `nnx.Param` of the stored values at `kernel`.
    """

    __array_ufunc__ = None  # makes NumPy's operators defer to ours

    def __init__(self, matrix: SparseMatrix, kind: type, metadata: Mapping[str, Any]) -> None:
        self.kind = kind
        self._hold(matrix, unsharded(metadata), kind)
        # Set afterwards, or Flax would shard again the leaves that already are.
        for variable, own in zip(self._variables(), leaf_metadata(metadata, matrix), strict=True):
            variable.set_metadata(variable.get_metadata() | own)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.weight_shape

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self.matrix.pattern.label.name
        raise TypeError(
            f"the parameter {f'{name!r} ' * bool(name)}is now {self.matrix}, and the model's own code reads it. Wrap "
            "the function that calls the model in jaxsparse.rewrite, and pass that the model itself as an argument, "
            "not its state. Or use jaxsparse.to_dense_model."
        )

    get_value = get_raw_value = __getitem__ = __array__ = __jax_array__ = _refuse
    __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __add__ = __radd__ = _refuse
    astype = reshape = transpose = swapaxes = _refuse
    value = raw_value = T = mT = property(_refuse)
