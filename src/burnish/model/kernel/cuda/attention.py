"""Decoding attention over a store of pages, with grouped heads and sliding windows."""

from functools import partial

import torch
from torch import Tensor

from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.launching import blocks, launch, padded, takes

PIECE = "paged attention"
MAX_SIZE = 256
MIN_PAGE = 16
# The least side of a product on tensor cores.
SEATS = 16

# Read at each launch, so that a sweep can set them.
SPAN = 512
"""The positions that one program attends to."""
TILE_BYTES = 16384
"""Of the keys that a program holds at once."""
WARPS = 4
STAGES = 2


def takes_paged(query: Tensor, key: Tensor, value: Tensor, page_size: int, window: int | None) -> bool:
    """Whether `attend_paged` may serve these, with a store of their dtype."""
    if not (takes(query, key, value) and query.ndim == key.ndim == 3 and key.shape == value.shape):
        return False
    (rows, heads, size), key_heads = query.shape, key.shape[1]
    case = (query.device, query.dtype, heads // key_heads, size, page_size, bool(window))
    return (
        query.dtype == key.dtype == value.dtype
        and key.shape == (rows, key_heads, size)
        and heads % key_heads == 0
        and size <= MAX_SIZE
        and MIN_PAGE <= page_size == padded(page_size)
        and pieces.passes(PIECE, case, partial(_check, *case))
    )


@torch.library.custom_op("burnish::attend_paged", mutates_args=("keys", "values"))
def attend_paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Store each row's new `key` and `value` [rows, key heads, size], and attend: [rows, heads, size].

    `keys` and `values` are [pages, key heads, page, size]. `lengths` [rows, 2] counts the prompt's tokens,
    and the row's own with the new one. `table` [rows, width] lists the prompt's pages, of which the last may
    end in a hole, and then the row's own. A row with no token of its own is idle, and gives zeros.
    A `window` of 0 is none.
    """
    from burnish.model.kernel.cuda.kernels.attention import attend_spans, merge_spans

    mixed = _result(query, key, value, keys, values, lengths, table, scale, window)
    (rows, heads, size), (_, key_heads, page, _) = query.shape, keys.shape
    repeats, columns, reach = heads // key_heads, max(padded(size), SEATS), table.shape[1] * page
    spans = blocks(min(window or reach, reach), SPAN)
    means = query.new_empty(rows, heads, spans, size, dtype=torch.float32)
    log_totals = query.new_empty(rows, heads, spans, dtype=torch.float32)
    grid = (rows, key_heads * blocks(repeats, SEATS))
    common = (*_strided(query, lengths, table), keys, values, means, log_totals, key_heads, scale, window)
    shape = {"REPEATS": repeats, "SIZE": size, "PADDED": columns, "PAGE": page, "SPAN": SPAN}
    # float32 is multiplied without tensor cores, in far more registers.
    tile = SEATS if query.dtype == torch.float32 else min(max(TILE_BYTES // (2 * columns), SEATS), 64)
    options = {"TILE": tile, "num_warps": WARPS * blocks(columns, 128), "num_stages": STAGES}
    launch(attend_spans, (*grid, spans), *common, SEATS=SEATS, **shape, **options)
    seats = min(padded(repeats), SEATS)
    launch(merge_spans, grid, *common, *_strided(key, value), mixed, spans, SEATS=seats, **shape)
    return mixed


@attend_paged.register_fake
def _result(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """The kernels trust their arguments, and a stray access would end the run."""
    rows, _, size = query.shape
    if not (
        key.shape == value.shape == (rows, keys.shape[1], size)
        and keys.shape == values.shape == (*keys.shape[:3], size)
        and all(each.dtype == query.dtype for each in (key, value, keys, values))
        and keys.is_contiguous()
        and values.is_contiguous()
    ):
        raise ValueError("The store must be contiguous, and have the new tokens' heads, size and dtype.")
    if lengths.shape != (rows, 2) or len(table) != rows or not lengths.dtype == table.dtype == torch.int32:
        raise ValueError("The lengths and the table must be int32, with a row for each query.")
    return query.new_empty(query.shape)


def _strided(*tensors: Tensor) -> list[object]:
    return [part for each in tensors for part in (each, *each.stride())]


def _check(
    device: torch.device, dtype: torch.dtype, repeats: int, size: int, page: int, has_window: bool
) -> None:
    generator, key_heads = torch.Generator().manual_seed(0), 2
    window = SPAN + 5 if has_window else 0
    # A hole, a page's last place, an idle row, a page's first place, and several spans. The window starts in
    # the prompt of one long row, and among the own tokens of the other.
    lengths = [(page + 3, 1), (5, page), (7, 0), (page, page + 1), (2 * page + 9, SPAN - 2), (3, SPAN + 40)]
    width = max(blocks(prompt, page) + blocks(own, page) for prompt, own in lengths)
    table = torch.randperm(len(lengths) * width, generator=generator, device="cpu").view(-1, width)
    new = torch.randn(len(lengths), key_heads, repeats + 2, size, generator=generator, device="cpu").to(dtype)
    query, key, value = new[:, :, 2:].flatten(1, 2), new[:, :, 0], new[:, :, 1]
    before = new.new_full((2, table.numel(), key_heads, page, size), torch.nan)
    after, expected = before.clone(), torch.zeros_like(query, dtype=torch.float64)
    for row, (prompt, own) in enumerate(lengths):
        if not own:
            continue
        start = blocks(prompt, page) * page
        slots = torch.tensor([*range(prompt), *range(start, start + own)][-window:], device="cpu")
        seen = torch.randn(len(slots), 2, key_heads, size, generator=generator, device="cpu").to(dtype)
        seen[-1] = torch.stack([key[row], value[row]])
        pages, places = table[row, slots // page], slots % page
        before[:, pages[:-1], :, places[:-1]], after[:, pages, :, places] = seen[:-1], seen
        keys, values = seen.double().permute(1, 2, 0, 3)
        scores = query[row].double().view(key_heads, repeats, size) @ keys.mT * size**-0.5
        expected[row] = (scores.softmax(-1) @ values).flatten(0, 1)

    store = [each.to(device, copy=True) for each in before]
    upload = torch.cat([table.new_tensor(lengths), table], 1).to(device, torch.int32)
    given = (each.to(device) for each in (query, key, value))
    actual = attend_paged(*given, *store, upload[:, :2], upload[:, 2:], size**-0.5, window)
    pieces.require_close(actual, expected, "result")
    if not torch.stack(store).cpu().isclose(after, rtol=0, atol=0, equal_nan=True).all():
        raise pieces.Mismatch("it stores the wrong keys or values in the self-check")
