_Target = tuple[int, int, int, int]
_Fields = tuple[object, ...]

def copy(
    from_layers: int,
    from_blocks: int,
    to_layers: int,
    to_blocks: int,
    page_bytes: int,
    layer_count: int,
    block_count: int,
    from_in_bytes: bool,
    /,
) -> None: ...
def supported() -> int: ...
def with_vnni() -> int: ...
def linear(
    target: _Target, layer: _Fields, adapters: tuple[int, int], x: int, residual: int, y: int, rows: int, /
) -> None: ...
def norm(target: _Target, norm: _Fields, width: int, x: int, residual: int, y: int, rows: int, /) -> None: ...
def expert(up: _Fields, down: _Fields, /) -> bytes: ...
def moe(target: _Target, layer: _Fields, x: int, residual: int, y: int, rows: int, /) -> None: ...
def pack(target: _Target, plain: int, count: int, words: int, places: int, sizes: int, /) -> None: ...
def weight_rows(target: _Target, layer: _Fields, outputs: int, count: int, rows: int, row_bytes: int, /) -> None: ...
def sample(
    target: _Target,
    logits: int,
    slots: int,
    positions: int,
    state: tuple[int, int, int, int],
    results: int,
    rows: int,
    vocabulary: int,
    slot_count: int,
    /,
) -> None: ...
def stack(
    target: _Target,
    layers: list[_Fields],
    states: list[_Fields],
    parallel_residual: bool,
    adapters: tuple[int, int],
    buffers: tuple[int, ...],
    rows: int,
    /,
) -> None: ...
def gated_delta(
    target: _Target, layer: _Fields, sequences: int, count: int, slots: int, stride: int, projected: int, y: int, /
) -> None: ...
def store(
    target: _Target, layer: _Fields, batch: _Fields, qkv: int, width: int, pages: int, tokens: int, y: int, /
) -> None: ...

attend = store_latent = attend_latent = store
