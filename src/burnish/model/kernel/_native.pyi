def gemm(
    lanes: int,
    threads: int,
    rows: int,
    columns: int,
    depth: int,
    a: int,
    a_row_stride: int,
    a_column_stride: int,
    b: int,
    b_row_stride: int,
    b_column_stride: int,
    c: int,
    c_row_stride: int,
    accumulate: bool,
    /,
) -> None: ...
def lanes() -> int: ...
def is_amd() -> bool: ...
