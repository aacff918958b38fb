"""The key-value store through which ranks find each other, with no socket and no other rank."""

from typing import Any, ClassVar

from ..gpu.backend import native
from ..gpu.gpu import VirtualGpu


class LoneStore(native._distributed_c10d.Store):  # type: ignore[misc]
    """It takes `TCPStore`'s arguments."""

    gpu: ClassVar[VirtualGpu]
    _kept: ClassVar[list["LoneStore"]] = []

    def __init__(self, host_name: str = "localhost", port: int = 0, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.host, self.port = host_name, port
        self._values: dict[str, bytes] = {}
        self._kept.append(self)  # C++ holds on to a store without keeping its Python half alive.

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        if key not in self._values:
            self.gpu.give_up(f"It waits for another rank to put {key!r} in the store, and only one rank runs.")
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        """Every rank adds the same, so that a barrier made by counting opens."""
        total = int(self._values.get(key, 0)) + amount * self.gpu.rank.world_size
        self.set(key, str(total))
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        wanted = expected.encode() if isinstance(expected, str) else expected
        if self._values.get(key, b"") == wanted:
            self.set(key, desired)
        return self._values.get(key, wanted)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        """The others have set theirs."""

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)
