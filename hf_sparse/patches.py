"""Wraps methods of other libraries' classes, where they offer no hook for what we must do.

A method is replaced on the class, because one that was set on an instance would go on referring to
that instance from a shallow copy. So each wrapper must leave the models that are not ours alone.
"""

import functools
from collections.abc import Callable
from typing import Any


def missing_name_error(owner: Any, name: str) -> RuntimeError:
    library = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    return RuntimeError(
        f"hf_sparse relies on `{owner.__name__}.{name}`, which this version of {library} no longer "
        f"has. Upgrade hf_sparse, or install an earlier {library}."
    )


@functools.cache
def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `instance.name(...)` call `wrapper(method, instance, ...)`. A repeat changes nothing.

    The owner may also be a module, whose function then has its first argument for the instance.
    """
    if not hasattr(owner, name):
        raise missing_name_error(owner, name)
    own = vars(owner).get(name)  # Another library may have wrapped it already.

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    @functools.wraps(getattr(owner, name))
    def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(own or inherited, self, *args, **kwargs)

    setattr(owner, name, wrapped)


@functools.cache
def wrap_class_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `cls.name(...)` call `wrapper(function, cls, ...)`. A repeat changes nothing."""
    if not isinstance(own := vars(owner).get(name), classmethod):
        raise missing_name_error(owner, name)
    function = own.__func__

    @functools.wraps(function)
    def wrapped(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(function, cls, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped))
