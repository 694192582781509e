"""Reads a tree that follows MaxText's conventions, where scanned layers lie on axis 1."""

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import names
from optim_transforms._routing.default_layout import Reader
from optim_transforms._routing.names import Parts
from optim_transforms._routing.tables import Reading

FEED_FORWARD = {"wi", "wi_0", "wi_1", "wo"}
_INTO_HEADS = {"query", "key", "value", "wq_b", "wkv_b", "qkv_proj"}


class MaxTextReader(Reader):
    """Each kind of layer has a fixed rank, and one more if it is scanned."""

    def is_bias_or_gain(self, parts: Parts) -> bool:
        return super().is_bias_or_gain(parts) or parts[-1] == "sinks"

    def read_weight(self, parts: Parts, rank: int) -> Reading | None:
        module = parts[-2] if len(parts) > 1 else ""
        if parts[-1] in FEED_FORWARD and rank in (3, 4):
            return Reading(Matrix((rank - 2,), (rank - 1,)), "MaxText's experts")
        if parts[-1] != "kernel" or rank == 2 or names.is_convolution(parts):
            return super().read_weight(parts, rank)
        if module in _INTO_HEADS:
            return Reading(Matrix((0,), (rank - 2, rank - 1)), "MaxText's attention")
        if module == "out":
            return Reading(Matrix((0, rank - 2), (rank - 1,)), "MaxText's attention")
        # A fused `wi` has one more axis, for its two halves.
        if rank == 3 or module == "wi":
            return Reading(Matrix((0,), (rank - 1,)), "MaxText's scanned dense layer")
        return super().read_weight(parts, rank)
