"""The base of bitsandbytes' global managers."""

from typing import Any, ClassVar

from typing_extensions import Self


class Singleton:
    _instance: ClassVar[Any] = None

    @classmethod
    def get_instance(cls) -> Self:
        """Return the one instance that the whole process shares."""
        if cls._instance is None:
            cls._instance = cls()
        return cls._instance
