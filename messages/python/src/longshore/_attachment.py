"""What a model carries beside its fields."""

from typing import Self


class Attachment:
    """Copies share it, a pickled copy gets an empty one, and comparisons ignore it."""

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self))

    def __hash__(self) -> int:
        return 0
