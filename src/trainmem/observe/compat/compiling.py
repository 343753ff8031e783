"""Keep our hooks out of torch.compile's sight, so that it neither traces nor recompiles them."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from trainmem.observe.patches import Patches

_eval_frame: Any = torch._C._dynamo.eval_frame
# Not None while a compiled function runs. Where torch cannot tell, it is assumed to.
_compilers_callback = getattr(_eval_frame, "get_eval_frame_callback", lambda: True)


class UncompiledPatches(Patches):
    """Inside a compiled graph these hooks vanish. Nothing here imports the compiler."""

    def wrapped(self, original: Any, hook: Callable[..., Any], is_active: list[bool]) -> Any:
        outside = self.uncompiled(hook)

        # One layer of calls, since a job goes through several of these at each update.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not is_active:
                return original(*args, **kwargs)
            if _compilers_callback() is None:
                return hook(original, *args, **kwargs)
            return outside(original, *args, **kwargs)

        self.skip_frames(wrapper)
        return wrapper

    def skip_frames(self, *functions: Any) -> None:
        """Frames of their own are left alone. They can still be traced as a part of a caller."""

        def skip(_: Any) -> None:
            for function in functions:
                sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)

        self.after_import("torch._dynamo", skip)

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It and all that it calls run as they are written."""
        target = function

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or _compilers_callback() is not None:
                return target(*args, **kwargs)
            return function(*args, **kwargs)

        def disable(_: Any) -> None:
            nonlocal target
            target = torch.compiler.disable(lambda *args, **kwargs: function(*args, **kwargs))

        self.after_import("torch._dynamo", disable)
        self.skip_frames(call)
        return call
