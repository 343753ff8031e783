"""Keep our hooks out of torch.compile's sight, so that it neither traces nor recompiles them."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from trainmem.observe.patches import Patches

# The function through which compiled code is entered, in newer and older versions of torch.
ENTRIES = ("compile_wrapper", "_fn")
ENTRIES_FILE = "eval_frame.py"


class UncompiledPatches(Patches):
    """Inside a compiled graph these hooks vanish. Nothing here imports the compiler."""

    def around(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        outside = self.uncompiled(hook)

        def choose(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return outside(original, *args, **kwargs)

        super().around(owner, name, choose)
        self.skip_frames(choose, getattr(owner, name))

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
            return target(*args, **kwargs)

        def disable(_: Any) -> None:
            nonlocal target
            target = torch.compiler.disable(lambda *args, **kwargs: function(*args, **kwargs))

        self.after_import("torch._dynamo", disable)
        self.skip_frames(call)
        return call
