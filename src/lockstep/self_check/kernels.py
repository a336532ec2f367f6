"""The start-up check that each kernel gives a row the same bits in a small batch as in a large one.

It watches the served model answer a few requests, so it sees the very shapes, formats and values that serving has.
"""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.ops.observed import ObservedOps
from lockstep.ops.types import Experts, HyperWeights, Matrix, Paged, Rows, SlotTable
from lockstep.protocol.errors import SelfCheckError
from lockstep.protocol.messages import EngineInfo, LogprobQuery, Request, Sampling
from lockstep.self_check import trial

if TYPE_CHECKING:
    from lockstep.engine.core import Core

_BATCH_SIZES = (1, 4, 17, 40, 130)  # On either side of each number of rows at which a kernel changes its schedule.
_PROMPT_TOKENS = 2200  # Enough for several segments of attention, and for an indexer to leave entries out.
_SCORED_TOKENS = 200
_NUM_SHORT_REQUESTS = 4
_NUM_NEW_TOKENS = 3
_ALIGNMENT_BYTES = 16


class _RowArguments(NamedTuple):
    """The names of an op's arguments that have an entry for each row, and of any cache that it writes."""

    read: tuple[str, ...]
    written: tuple[str, ...] = ("out",)
    keeps_run_starts: bool = False  # It takes earlier positions from its own input, so no run may lose its start.


# Every op that computes with floats, but for `conclude`, which has one variant for any number of rows.
_CHECKED_OPS = {
    "embed": _RowArguments(("tokens",)),
    "linear": _RowArguments(("x",)),
    "gated_linear": _RowArguments(("x",)),
    "route": _RowArguments(("logits", "rows"), ("ids", "weights")),
    "experts": _RowArguments(("x", "ids", "weights", "add")),
    "expert_terms": _RowArguments(("x", "ids"), ("terms",)),
    "add_terms": _RowArguments(("terms", "ids", "weights", "add")),
    "rms_norm": _RowArguments(("x", "add")),
    "rotate": _RowArguments(("x", "rows")),
    "store": _RowArguments(("x", "rows"), ("cache",)),
    "hyper_read": _RowArguments(("streams",)),
    "hyper_mix": _RowArguments(("streams",), ("mix", "pre")),
    "hyper_write": _RowArguments(("update", "mix"), ("streams",)),
    "hyper_step": _RowArguments(("update", "mix", "pre"), ("streams", "out")),
    "hyper_mean": _RowArguments(("streams", "pre")),
    "engram_write": _RowArguments(("memory",), ("streams",)),
    "attention": _RowArguments(("q", "rows")),
    "latent_attention": _RowArguments(("q", "rows")),
    "sparse_attention": _RowArguments(("q", "rows", "selected")),
    "select": _RowArguments(("q", "weights", "rows", "among", "nominate")),
    "pool_pairs": _RowArguments(("x", "rows"), keeps_run_starts=True),
    "compress": _RowArguments(("x", "rows"), ("cache",), keeps_run_starts=True),
    "sample": _RowArguments(("logits", "rows", "masks")),
    "survey": _RowArguments(("logits", "surveyed")),
    "score": _RowArguments(("logits", "tokens"), ("logprobs", "normalizers")),
}


def needs_kernel_check(ops: Ops) -> bool:
    """Whether these are the GPU's portable kernels, which the tests have shown to keep their bits on no card."""
    if ops.name != "cuda":
        return False
    from lockstep.ops.cuda import card  # Needs Triton.

    return not card.current().is_hopper


def check_kernels(core: "Core") -> set[str]:
    """Returns the names of the ops that were checked. The engine must be idle."""
    watcher = _BatchWatcher()
    with core.runner.through(ObservedOps(core.runner.ops, watcher)):
        trial.run(core, _requests(core.info))
    if watcher.failure:  # Not raised in the step, in which other ranks would be waiting for this one.
        raise SelfCheckError(
            f"self-check: on {core.runner.ops.hardware}, {watcher.failure}, so batching would change the output"
        )
    return watcher.checked_ops


def _requests(info: EngineInfo) -> list[Request]:
    """Short ones, so that several rows are sampled at once, and a long one that has some of its prompt scored."""
    num_new_tokens = min(_NUM_NEW_TOKENS, info.max_request_tokens - 1)
    sampling = Sampling(max_new_tokens=num_new_tokens, temperature=1, top_p=0.9, seed=0)

    def request(number: int, num_tokens: int) -> Request:
        num_tokens = min(num_tokens, info.max_request_tokens - num_new_tokens)
        return Request(
            id=f"kernels-{number}",
            input_ids=trial.arbitrary_tokens(num_tokens, info.vocab_size, salt=number),
            sampling=sampling,
            logprobs=LogprobQuery(prompt_start=max(num_tokens - _SCORED_TOKENS, 0)),
        )

    lengths = [2] * _NUM_SHORT_REQUESTS + [_PROMPT_TOKENS]
    return [request(number, num_tokens) for number, num_tokens in enumerate(lengths)]


class _BatchWatcher:
    """An observer. At the first call of each op, shape and format, it repeats the op on copies of some of the rows."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.checked_ops: set[str] = set()
        self._seen: set[object] = set()

    def __call__(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name not in _CHECKED_OPS or self.failure:
            return op(*args, **kwargs)
        _, *names = inspect.signature(getattr(Ops, name)).parameters  # Without `self`.
        arguments = dict(zip(names, args, strict=False)) | kwargs
        kind = name, *map(_kind_of, arguments.values())
        if kind in self._seen:
            return op(*args, **kwargs)
        self._seen.add(kind)

        def run(changes: dict[str, Any]) -> None:
            changed = arguments | changes
            op(*(changed[key] for key in names[: len(args)]), **{key: changed[key] for key in kwargs})

        return self._run_and_compare(name, run, arguments)

    def _run_and_compare(self, name: str, run: Callable[[dict[str, Any]], None], arguments: dict[str, Any]) -> None:
        read, written, keeps_run_starts = _CHECKED_OPS[name]
        if window := arguments.get("window"):  # A block's window is counted from the start of its run.
            keeps_run_starts = window.block > 0
        per_row = {key: arguments[key] for key in (*read, *written) if arguments.get(key) is not None}
        written = tuple(key for key in written if key in per_row)
        num_rows = next(len(value) for value in per_row.values() if isinstance(value, Tensor))
        batches = _batches(num_rows, per_row.get("rows"), keeps_run_starts=keeps_run_starts)
        # Copied first, since some ops overwrite their inputs.
        copies = [{key: _take(value, batch) for key, value in per_row.items()} for batch in batches]
        run({})
        for batch, copy in zip(batches, copies, strict=True):
            expected = [part for key in written for part in _contents(_take(per_row[key], batch), copy.get("rows"))]
            run(copy)
            actual = [part for key in written for part in _contents(copy[key], copy.get("rows"))]
            self.checked_ops.add(name)
            if not all(map(_have_same_bits, actual, expected)):
                matrices = "".join(f" on {text}" for text in map(_describe_weights, arguments.values()) if text)
                self.failure = (
                    f"the {name} kernel{matrices} gives a row other bits in a batch of {len(batch)} than in one of "
                    f"{num_rows}"
                )
                return


def _batches(num_rows: int, rows: Rows | None, *, keeps_run_starts: bool) -> list[Tensor]:
    """The indices of each smaller batch. Where it may, that takes the latest positions, which see the most entries."""
    if rows is None:  # Padding comes last. Skipping a row moves the others within their tiles.
        return [torch.arange(1, size + 1) for size in _BATCH_SIZES if size < num_rows]
    live = (rows.slots >= 0).nonzero().flatten().cpu()
    return [live[:size] if keeps_run_starts else live[-size:] for size in _BATCH_SIZES if size < len(live)]


def _take(value: Any, batch: Tensor) -> Any:
    """A copy of those rows of an argument. Caches, tables and weights, like numbers, are the same for all rows."""
    if isinstance(value, Tensor):
        return _copy_in_same_layout(value, batch)
    if isinstance(value, Paged | SlotTable | HyperWeights) or not is_dataclass(value) or isinstance(value, type):
        return value
    taken = replace(value, **{field.name: _take(getattr(value, field.name), batch) for field in fields(value)})
    if isinstance(taken, Rows):  # A run that was cut starts anew.
        taken.offsets.clamp_(max=torch.arange(len(batch), dtype=torch.int32, device=taken.offsets.device))
    return taken


def _copy_in_same_layout(tensor: Tensor, batch: Tensor) -> Tensor:
    """Triton compiles a kernel for each alignment of pointers and strides, and serving uses only these."""
    shape = len(batch), *tensor.shape[1:]
    start = tensor.data_ptr() % _ALIGNMENT_BYTES // tensor.element_size()
    last = start + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
    return tensor.new_empty(last + 1).as_strided(shape, tensor.stride(), start).copy_(tensor[batch])


def _contents(written: Tensor | Paged, rows: Rows | None) -> list[Tensor]:
    """A tensor itself, or copies of the pages of a cache that hold the rows' entries."""
    if isinstance(written, Tensor):
        return [written]
    assert rows is not None
    columns = (rows.positions // written.stride // written.page_entries).clamp(max=written.table.shape[1] - 1)
    pages = written.table[rows.slots, columns].unique().clamp(min=0)
    return [part.view(torch.uint8)[pages] for part in written.parts if part.numel()]


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Any NaN may stand for another."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[first.element_size()]
    is_same = first.view(integers) == second.view(integers)
    return bool((is_same | (first.isnan() & second.isnan())).all())


def _describe_weights(value: object) -> str:
    if isinstance(value, Experts):
        return f"{_describe_weights(value.gate_up[0])} and {_describe_weights(value.down[0])}"
    if not isinstance(value, Matrix):
        return ""
    formats = value.format if value.up is None else f"{value.format} and {value.up.format}"
    return f"{value.n} x {value.k} {formats} weights"


def _kind_of(value: object) -> object:
    """What may select another kernel, or another variant of one."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Paged):
        return value.width, value.num_coded, value.stride
    return _describe_weights(value) or type(value)
