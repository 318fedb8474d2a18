from collections.abc import Sequence

FIRST_UNEVEN_MARK: int

class Registration:
    @property
    def size(self) -> int: ...
    @property
    def first_rank(self) -> int: ...
    @property
    def global_size(self) -> int: ...
    @property
    def warnings(self) -> list[str]: ...
    def cancel(self) -> None: ...

def register(
    context: object,
    struct_version: int,
    components: Sequence[str],
    name: str,
    strict: bool,
    timeout: float,
    deterministic: bool,
    join_world: bool,
    communicator: int | None,
    main_thread: int,
) -> Registration: ...
def raise_interrupt() -> None: ...
def struct_version(custom_device: object) -> int: ...
def uneven_shapes(mark: int) -> tuple[str, list[list[int]]] | None: ...
