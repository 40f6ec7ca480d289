"""The matrix that layers and converted models hold in place of `Panels`."""

from jaxsparse._src.core.format import format_name, wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.formats.panels.pattern import PanelPattern


class Paneled(SparseMatrix):
    """A matrix whose leaves are those of a stack of equally wide parts, and so can be sharded along that side."""

    pattern: PanelPattern

    @classmethod
    def of(cls, parts: SparseMatrix, axis: int, size: int) -> "Paneled":
        """Joins a stack `[..., count, rows, columns]` into a matrix of this size along the axis."""
        pad = parts.shape[-3] * parts.shape[axis] - size
        return cls(
            parts.values, PanelPattern(parts=parts.pattern.broadcast_to(parts.shape[:-2]), axis=axis, pad=pad)
        )

    @property
    def parts(self) -> SparseMatrix:
        parts = wrap(self.values, self.pattern.parts_for(self.ndim - 2))
        return parts.mT if self.pattern.transposed else parts

    def _size(self) -> str:
        return f"{format_name(self.pattern)}, nse={self.nse}"
