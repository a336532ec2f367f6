"""Which kernel takes attention in which all heads share each entry. The number of rows has no say."""

from torch import Tensor

from lockstep.ops.cuda import attention, card, rowwise
from lockstep.ops.cuda.hopper import attention as hopper_attention
from lockstep.ops.cuda.hopper import narrow, sources
from lockstep.ops.cuda.launch import Workspace
from lockstep.ops.rotation import rotating
from lockstep.ops.types import HeadRotation, Paged, Rows, Window


def attend(
    workspace: Workspace,
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    window: Window | None,
    cache: Paged | None,
    selected: Tensor | None,
    sinks: Tensor | None,
    rotation: HeadRotation | None,
) -> None:
    if window is not None and narrow.suits(q, out, window, cache, rotation):
        narrow.attend(workspace, q, rows, scale, out, window, cache, selected, sinks, rotation)
        return
    has_wide_tiles = card.current().is_hopper and sources.are_readable(q, out, cache, window)
    kernel = hopper_attention.attend if has_wide_tiles else attention.attend
    with rotating(rowwise.rotate, rotation, q, rows, out):
        kernel(workspace, q, rows, scale, out, keys=cache, window=window, selected=selected, sinks=sinks)
