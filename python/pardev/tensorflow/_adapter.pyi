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
    def backend(self) -> str: ...
    @property
    def warnings(self) -> list[str]: ...
    def cancel(self) -> None: ...

class Arguments:
    def __init__(
        self,
        components: Sequence[str],
        name: str,
        strict: bool,
        timeout: float,
        deterministic: bool,
        backend: str | None,
    ) -> None: ...

def register(
    context: object,
    struct_version: int,
    arguments: Arguments,
    join_world: bool,
    communicator: int | None,
    main_thread: int,
) -> Registration: ...
def refuse(
    join_world: bool, communicator: int | None, cause: str, timeout: float
) -> None: ...
def raise_interrupt() -> None: ...
def struct_version(custom_device: object) -> int: ...
def uneven_shapes(mark: int) -> tuple[str, list[list[int]]] | None: ...
