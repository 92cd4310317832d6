"""Spares Triton's interpreter work that has no effect, which is over half of its time."""

import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # It works out every integer operation again in 64 bits, and looks at that only when debugging.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_once_a_launch(interpreter)
    _remember_dtypes(interpreter)


def _patch_once_a_launch(interpreter):
    """It patches the language anew for each call that a kernel makes, though that stays patched."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_dtypes(interpreter):
    look_up = functools.cache(numpy_dtype := interpreter._get_np_dtype)

    def remembered(dtype):
        return numpy_dtype(dtype) if dtype.scalar.is_ptr() else look_up(dtype.scalar)

    interpreter._get_np_dtype = remembered
