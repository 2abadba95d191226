"""Attention for one new token a row, over pages.

`attend_spans` reads the tokens that came before, and `merge_spans` adds the new one and stores it. So no
launch both reads and writes the store. Both walk positions, not pages: the page size changes no bit.
"""

import triton
import triton.language as tl

_UNSPECIALISED = [
    "Query", "query_row", "query_head", "query_column",
    "Lengths", "lengths_row", "lengths_column", "Table", "table_row", "table_column",
    "key_heads", "window",
]  # fmt: skip
_NEW_TOKEN = ["Key", "key_row", "key_head", "key_column", "Value", "value_row", "value_head", "value_column"]


@triton.jit
def _extent(Lengths, lengths_column, window):
    """The prompt's length, the first position that the new token sees, and its own, or -1 in an idle row."""
    prompt = tl.load(Lengths)
    own = tl.load(Lengths + lengths_column)
    newest = tl.where(own > 0, prompt + own - 1, -1)
    return prompt, tl.where(window > 0, tl.maximum(newest + 1 - window, 0), 0), newest


@triton.jit
def _seats(REPEATS: tl.constexpr, SEATS: tl.constexpr):
    """A program serves one key head, and up to `SEATS` of the query heads that share it."""
    benches: tl.constexpr = (REPEATS + SEATS - 1) // SEATS
    shared = tl.program_id(1) // benches
    repeat = tl.program_id(1) % benches * SEATS + tl.arange(0, SEATS)
    return shared, shared * REPEATS + repeat, repeat < REPEATS


@triton.jit
def _places(Table, table_column, position, is_real, prompt, shared, key_heads, PAGE: tl.constexpr):
    """Where these positions lie in the store, counted in vectors. The row's own start on a new page."""
    slot = position + tl.where(position < prompt, 0, (PAGE - prompt % PAGE) % PAGE)
    page = tl.load(Table + slot // PAGE * table_column, mask=is_real, other=0)
    return (page.to(tl.int64) * key_heads + shared) * PAGE + slot % PAGE


@triton.jit(do_not_specialize=_UNSPECIALISED)
def attend_spans(
    Query, query_row, query_head, query_column,
    Lengths, lengths_row, lengths_column, Table, table_row, table_column,
    Keys, Values, Means, LogTotals, key_heads, scale, window,
    REPEATS: tl.constexpr, SEATS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """On a grid of rows, benches and spans. A span past its row's end leaves its results unwritten."""
    row = tl.program_id(0).to(tl.int64)
    prompt, first, newest = _extent(Lengths + row * lengths_row, lengths_column, window)
    start = first + tl.program_id(2) * SPAN
    end = tl.minimum(start + SPAN, newest)
    if start < end:
        shared, head, is_seated = _seats(REPEATS, SEATS)
        column = tl.arange(0, PADDED)[None, :]
        is_asked = is_seated[:, None] & (column < SIZE)
        asked = row * query_row + head[:, None] * query_head + column * query_column
        query = tl.load(Query + asked, mask=is_asked, other=0.0)
        top = tl.full([SEATS], -float("inf"), tl.float32)
        total = tl.full([SEATS], 0.0, tl.float32)
        mixed = tl.full([SEATS, PADDED], 0.0, tl.float32)
        for tile in range(start, end, TILE):
            position = tile + tl.arange(0, TILE)
            is_seen = position < end
            place = _places(
                Table + row * table_row, table_column, position, is_seen, prompt, shared, key_heads, PAGE
            )
            stored = place[:, None] * SIZE + column
            is_stored = is_seen[:, None] & (column < SIZE)
            keys = tl.load(Keys + stored, mask=is_stored, other=0.0)
            # Left to itself, Triton rounds float32 operands to TF32.
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(is_seen[None, :], scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp(scores - higher[:, None])
            fade = tl.exp(top - higher)
            values = tl.load(Values + stored, mask=is_stored, other=0.0)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
            total = total * fade + tl.sum(weights, 1)
            top = higher
        result = (row * key_heads * REPEATS + head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(Means + result[:, None] * SIZE + column, mixed / total[:, None], mask=is_asked)
        tl.store(LogTotals + result, top + tl.log(total), mask=is_seated)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, *_NEW_TOKEN, "spans"])
def merge_spans(
    Query, query_row, query_head, query_column,
    Lengths, lengths_row, lengths_column, Table, table_row, table_column,
    Keys, Values, Means, LogTotals, key_heads, scale, window,
    Key, key_row, key_head, key_column, Value, value_row, value_head, value_column, Mixed, spans,
    REPEATS: tl.constexpr, SEATS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """On a grid of rows and benches. It takes a row's own spans in order, however many the grid had."""
    row = tl.program_id(0).to(tl.int64)
    prompt, first, newest = _extent(Lengths + row * lengths_row, lengths_column, window)
    shared, head, is_seated = _seats(REPEATS, SEATS)
    column = tl.arange(0, PADDED)[None, :]
    is_asked = is_seated[:, None] & (column < SIZE)
    is_live = newest >= 0
    is_new = is_live & (column < SIZE)
    asked = row * query_row + head[:, None] * query_head + column * query_column
    query = tl.load(Query + asked, mask=is_live & is_asked, other=0.0)
    key = tl.load(Key + row * key_row + shared * key_head + column * key_column, mask=is_new, other=0.0)
    value = tl.load(
        Value + row * value_row + shared * value_head + column * value_column, mask=is_new, other=0.0
    )
    if tl.program_id(1) % ((REPEATS + SEATS - 1) // SEATS) == 0:
        place = _places(
            Table + row * table_row, table_column, newest, is_live, prompt, shared, key_heads, PAGE
        )
        tl.store(Keys + place * SIZE + column, key, mask=is_new)
        tl.store(Values + place * SIZE + column, value, mask=is_new)

    top = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
    total = tl.full([SEATS], 1.0, tl.float32)
    mixed = tl.broadcast_to(value.to(tl.float32), [SEATS, PADDED])
    result = row * key_heads * REPEATS + head
    for span in range((newest - first + SPAN - 1) // SPAN):
        log_total = tl.load(LogTotals + result * spans + span, mask=is_seated, other=0.0)
        mean = tl.load(Means + (result[:, None] * spans + span) * SIZE + column, mask=is_asked, other=0.0)
        higher = tl.maximum(top, log_total)
        weight = tl.exp(log_total - higher)
        fade = tl.exp(top - higher)
        mixed = mixed * fade[:, None] + mean * weight[:, None]
        total = total * fade + weight
        top = higher
    tl.store(Mixed + result[:, None] * SIZE + column, mixed / total[:, None], mask=is_asked)
