_Target = tuple[int, bool, int]
_Fields = tuple[object, ...]

def widest_lanes() -> int: ...
def linear(target: _Target, layer: _Fields, x: int, residual: int, y: int, rows: int, /) -> None: ...
def store(
    target: _Target, layer: _Fields, batch: _Fields, qkv: int, width: int, pages: int, tokens: int, y: int, /
) -> None: ...

attend = store
