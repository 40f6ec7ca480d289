"""Opens the files of `torch.save`, only ever with `weights_only=True`."""

import functools
import importlib.util
import pickle
import pickletools
import re
import zipfile
from typing import Any

from jaxsparse._src.io.open_files import OpenFile
from jaxsparse._src.torch import torch_tensors
from jaxsparse._src.torch.sources import Decoded, Sources
from jaxsparse._src.torch.state_dicts import sources_of, weights_in
from jaxsparse._src.torch.torch_state import alone_and_quiet

_SAFE_TORCH = "2.10"

# The names that get a stand-in, which runs none of their code. Modules move, so a class counts by its last part.
_TENSORS = r"(torch\.sparse|torchao|xformers)\.(\w+\.)*({})".format(
    "|".join([*torch_tensors.CLASSES, torch_tensors.UNDECODED])
)
_DICTS = r"builtins\.dict|collections\.defaultdict|(pytorch_)?lightning\w*\.[\w.]+\.AttributeDict"
_SETTINGS = (
    r"torchao\.(\w+\.)*(\w+Layout(Type)?|ZeroPointDomain|MappingType|Per(Row|Tensor|Axis|Group|Token)"
    r"|QuantizeTensorTo\w+Kwargs|Float8MMConfig|KernelPreference|_(int8|float8|input_activation)\w*_quant\w*)"
    # What training checkpoints keep beside their weights.
    r"|argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path|datetime\.(date|datetime|timedelta)"
    r"|builtins\.(list|int|float|range|slice)|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
)


class _Setting:
    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        pass


class _Dict:
    def __new__(cls, *args: Any) -> Any:
        return {}


class Pickles:
    """The pickles of one checkpoint.

    Zip files are mapped, and pages that were read would stay resident. So one file is mapped at a time, and anew
    whenever as much as its largest tensor has been read.
    """

    def __init__(self) -> None:
        self._file: OpenFile | None = None
        self._sources: Sources = {}
        self._left = 0

    def open(self, file: OpenFile, zipped: bool) -> Sources:
        _check_torch(file)
        try:
            mapped, names = zipped and _check_archive(file), _names(file, zipped)
        except Exception as error:  # these readers raise nearly every kind on a truncated file
            raise ValueError(
                f"{file.path} is damaged or truncated, or is not from torch.save: {error!r}"
            ) from error
        load = functools.partial(_load, file, mapped, names)
        sources = load()
        if not mapped:
            return sources
        budget = max(max(source.nbytes for source in sources.values()), len(sources) << 16)

        def read(name: str, nbytes: int) -> Decoded:
            file.check_unchanged()
            if self._file is not file or nbytes > self._left:
                self._sources = {}
                self._sources, self._file, self._left = load(), file, budget
            self._left -= nbytes
            source = self._sources[name]
            if self._left < nbytes:
                self._sources, self._file = {}, None
            decoded = source.read()
            file.check_unchanged()
            return decoded

        lazy = {
            source: source.replace(read=functools.partial(read, name, source.nbytes))
            for name, source in sources.items()
        }
        return {name: lazy[source] for name, source in sources.items()}


def _check_torch(file: OpenFile) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ImportError(
            f"{file.path} is a pickle, and reading it needs torch: install jaxsparse's [torch] extra"
        )
    import torch

    if torch.torch_version.TorchVersion(torch.__version__) < _SAFE_TORCH:
        raise ImportError(
            f"{file.path} is a pickle, and reading it needs torch {_SAFE_TORCH} or later. In torch {torch.__version__} "
            "a crafted file can run code despite weights_only=True (CVE-2026-24747). Upgrade torch, or use a "
            "safetensors file."
        )


def _check_archive(file: OpenFile) -> bool:
    """Checks the checksums, which torch does not. Returns whether the file can be mapped."""
    with file.stream() as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch can be told to write none
                with archive.open(member) as contents:
                    while contents.read(1 << 20):
                        pass
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _names(file: OpenFile, zipped: bool) -> list[str]:
    """Returns the classes and functions that the file names."""
    import torch

    if zipped:
        try:
            with alone_and_quiet(), file.stream() as stream:  # it omits what another load has allowed
                return torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        except pickle.UnpicklingError:  # which loading will explain
            return []
    with file.stream() as stream:  # three small pickles come first
        names = {
            str(name) for _ in range(4) for op, name, _ in pickletools.genops(stream) if op.name == "GLOBAL"
        }
    modern = {"__builtin__ xrange": "builtins range", "__builtin__ long": "builtins int"}
    return [modern.get(name, name).replace("__builtin__ ", "builtins ").replace(" ", ".") for name in names]


def _stand_in(name: str) -> type | None:
    import torch

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise TypeError(f"a stand-in for {name} cannot compute")

    if re.fullmatch(_TENSORS, name):
        return type(name.rpartition(".")[2], (torch.Tensor,), {"__torch_dispatch__": classmethod(refuse)})
    return _Dict if re.fullmatch(_DICTS, name) else _Setting if re.fullmatch(_SETTINGS, name) else None


def _load(file: OpenFile, mapped: bool, names: list[str]) -> Sources:
    import torch

    path = file.path
    stand_ins: list[Any] = [(made, name) for name in names if (made := _stand_in(name))]
    try:
        # The decoders check sparse indices, and can name the key.
        with (
            alone_and_quiet(),
            torch.serialization.safe_globals(stand_ins),
            torch.sparse.check_sparse_tensor_invariants(False),
            file.stream() as stream,
        ):
            saved = torch.load(
                file.alias if mapped else stream, map_location="cpu", weights_only=True, mmap=mapped
            )
    except pickle.UnpicklingError as error:
        if "GLOBAL torch.ScriptObject" in str(error):
            raise ValueError(
                f"{path} holds a layer that is packed in a way that only torch can read. Dequantise it there first."
            ) from None
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} names {named[1]!r}, which is unknown code, and loading it could run that code. "
                "Save model.state_dict() alone."
            ) from None
        raise ValueError(
            f"{path} is damaged, holds objects other than tensors, or was saved with a pickle_protocol other "
            "than torch's default. Save model.state_dict() alone."
        ) from error
    except Exception as error:
        raise ValueError(f"{path} is damaged or truncated, or is not from torch.save: {error!r}") from error
    file.check_unchanged()
    return sources_of(weights_in(saved, path), path)
