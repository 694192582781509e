"""Reads a tree that follows PyTorch's conventions."""

import functools

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import names
from optim_transforms._routing.default_layout import OUT_IN, Reader
from optim_transforms._routing.kernel_axes import WIDEST_WINDOW, Shape
from optim_transforms._routing.names import Parts
from optim_transforms._routing.tables import Reading

# What a task's class, DDP, PEFT or `torch.compile` puts in front of the model's own names.
_WRAPPERS = {"params", "model", "module", "base_model", "_orig_mod"}
_HEADS = {"fc", "score", "qa_outputs", "proj_out", "output", "vocab_projector", "embed_out"}
# GPT-2's layers, and whether each has more outputs than inputs where it is not square.
_GPT2_WIDENS = {"c_attn": True, "c_fc": True, "q_attn": True, "c_proj": False}


class PyTorchReader(Reader):
    """Dense layers are (out, in), and convolutions (out, in, window..)."""

    def is_head(self, parts: Parts) -> bool:
        own = _own(parts)
        is_top = len(own) == 2 and own[0] in _HEADS
        return super().is_head(parts) or is_top or (len(own) > 1 and own[0] == "cls")

    def is_table(self, parts: Parts) -> bool:
        return names.is_table(_unadapted(parts), len(self.shapes[parts])) or _own(parts)[:-1] == (
            "shared",
        )

    def read_weight(self, parts: Parts, rank: int) -> Reading | None:
        if parts[-1] == "kernel":
            return super().read_weight(parts, rank)
        # PyTorch's own Muon knows nothing of GPT-2.
        if _gpt2_module(parts) and self.by_role:
            return self._gpt2(parts)
        if rank == 2:
            return Reading(OUT_IN, "PyTorch's (out, in)")
        return self._higher_rank(parts) if parts[-1] == "weight" else None

    def _higher_rank(self, parts: Parts) -> Reading | None:
        shape, bias = self.shapes[parts], self._bias(parts)
        rest = tuple(range(2, len(shape)))
        convolution = Reading(Matrix((1, *rest), (0,)), "PyTorch's convolution")
        transposed = Reading(Matrix((0, *rest), (1,)), "PyTorch's transposed convolution")
        if bias is None:
            has_window = max(shape[2:]) <= WIDEST_WINDOW and not names.is_projection(parts)
            if not has_window and not names.is_convolution(parts):
                return None
            return transposed if names.is_transposed(parts) else convolution
        if bias == shape[1:2] and (bias != shape[:1] or names.is_transposed(parts)):
            return transposed
        if bias == shape[:1]:
            return convolution
        if bias != shape[: len(bias)] or not 1 < len(bias) < len(shape):
            return None
        stacked = Matrix(tuple(range(len(bias), len(shape))), (len(bias) - 1,))
        return Reading(stacked, "a stack of PyTorch's layers, by its bias")

    def _gpt2(self, parts: Parts) -> Reading | None:
        """Hugging Face's GPT-2 stores (in, out). nanoGPT has the same names, and (out, in)."""
        scopes = (parts[:depth] for depth in range(len(parts), -1, -1))
        known = self._inputs_come_first
        if (first := next((known[scope] for scope in scopes if scope in known), None)) is None:
            return None
        rows, columns = ((len(self.shapes[parts]) - back,) for back in (2, 1))
        if first:
            return Reading(Matrix(rows, columns), "GPT-2's (in, out)")
        return Reading(Matrix(columns, rows), "PyTorch's (out, in)")

    @functools.cached_property
    def _inputs_come_first(self) -> dict[Parts, bool]:
        """What the layers that are not square say, for themselves and for the scopes above."""
        known: dict[Parts, bool] = {}
        for parts, shape in self.shapes.items():
            if (module := _gpt2_module(parts)) and len(shape) > 1 and shape[-2] != shape[-1]:
                bias, widens = self._bias(parts), shape[-1] > shape[-2]
                first = bias[-1] == shape[-1] if bias else widens == _GPT2_WIDENS[module]
                for depth in range(len(parts) + 1):
                    known.setdefault(parts[:depth], first)
        return known

    def _bias(self, parts: Parts) -> Shape | None:
        return self.shapes.get((*parts[:-1], "bias"))


def _own(parts: Parts) -> Parts:
    """The path from the model's top level, without the indices of a `Sequential`."""
    start = next((at for at, part in enumerate(parts) if part not in _WRAPPERS), 0)
    rest = _unadapted(parts[start + 1 :])
    return (parts[start], *(part for part in rest if not part.isdigit()))


def _unadapted(parts: Parts) -> Parts:
    """The path that a layer had before PEFT wrapped it or copied it."""
    if parts[-3:-2] == ("modules_to_save",):
        return (*parts[:-3], parts[-1])
    return tuple(part for part in parts if part not in ("base_layer", "original_module"))


def _gpt2_module(parts: Parts) -> str | None:
    *_, module, leaf = ("", "", *_unadapted(parts))
    return module if leaf == "weight" and module in _GPT2_WIDENS else None
