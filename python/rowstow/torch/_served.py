"""An export in a server's memory, which follows its deltas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from rowstow import _core
from rowstow._documents import FilePath
from rowstow._errors import InputError
from rowstow._export import info_of

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


def _read(file: _core.ExportFile) -> dict[str, Tensor]:
    tensors = {}
    for name, (dtype, shape) in file.tensors().items():
        with torch.inference_mode(False):  # whose tensors cannot be written later
            tensors[name] = torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
        file.read(name, tensors[name].data_ptr())
    return tensors


class Export(Mapping[str, Tensor]):
    """A full export's tensors by name, on the CPU, with their checksums verified."""

    def __init__(self, file: FilePath) -> None:
        opened = _core.ExportFile(file)
        info = info_of(opened.info())
        if info.base:
            raise InputError(f"{file}: is a delta", "start from the full export before it")
        self._tensors = _read(opened)
        #: Of the last file that was taken.
        self.step, self.id = info.step, info.id

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def apply(self, file: FilePath) -> None:
        """Takes the next delta, and refuses any other before it changes anything. Tensors change
        in place, but a hashed table gets new ones if its keys change."""
        opened = _core.ExportFile(file)
        opened.check_delta(self.id, self.step)
        delta = _read(opened)
        for table in [name for name, tensor in self.items() if tensor.dim() == 2]:
            changed, rows = delta[f"{table}.changed"], delta[f"{table}.rows"]
            if f"{table}.evicted" in delta:
                changed = self._rekey(table, changed, delta[f"{table}.evicted"])
            self[table][changed] = rows
            if f"{table}.remapped" in delta:
                self[f"{table}.map"][delta[f"{table}.remapped"]] = delta[f"{table}.map"]
        info = opened.info()
        self.step, self.id = info.step, info.id

    def _rekey(self, table: str, changed: Tensor, evicted: Tensor) -> Tensor:
        """Drops the evicted keys, and makes room for new ones. Returns the changed keys' rows."""
        old = self[f"{table}.keys"]
        kept = ~torch.isin(old, evicted)
        keys = torch.cat([old[kept], changed]).unique()
        if not torch.equal(keys, old):
            with torch.inference_mode(False):
                rows = self[table].new_empty(len(keys), self[table].shape[1])
            rows[torch.searchsorted(keys, old[kept])] = self[table][kept]
            self._tensors.update({table: rows, f"{table}.keys": keys})
        return torch.searchsorted(keys, changed)
