"""The list of formats. Importing this module makes them known to the rest of the library."""

from jaxsparse._src.core.format import FORMATS
from jaxsparse._src.formats.bitmap.format import BITMAP
from jaxsparse._src.formats.block.format import BLOCK
from jaxsparse._src.formats.csr.format import CSR_FORMAT
from jaxsparse._src.formats.panels.format import PANELS
from jaxsparse._src.formats.semi.format import SEMI

# From the most structured to the most general, which is the order in which conversions try them.
FORMATS.update({format.name: format for format in (SEMI, BLOCK, BITMAP, CSR_FORMAT, PANELS)})
