"""Act on a module once the script imports it, and tell the audit which modules it imports."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from trainmem.observe.discovery.access_paths import (
    is_installed,
    is_library,
    module_of,
    package,
    stack,
)
from trainmem.script.events import Imported
from trainmem.script.process.channel import Channel


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self.action()

            spec.loader.exec_module = execute_then_act
        return spec


class ImportReport:
    """Lists the modules that a later run may import ahead of the script.

    Libraries read settings such as OMP_NUM_THREADS on import. So the list ends where the script
    first sets one, and otherwise where it starts to train or launches its ranks.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._sent = channel, False
        self._places = tuple(entry for entry in sys.path if entry.endswith("-packages"))

    def on_audit_event(self, event: str, arguments: Any) -> None:
        if self._sent or event not in ("os.putenv", "os.unsetenv", "subprocess.Popen"):
            return
        top = next((frame for frame in stack() if frame.f_code.co_name == "<module>"), None)
        if top is None or module_of(top) == "__main__" or not is_installed(module_of(top)):
            self.send()  # and not a library that sets itself up on import

    def send(self) -> None:
        if self._sent:
            return
        self._sent = True
        # The user's own package may be installed too, and may do anything on import.
        own = {package(name) for name in map(module_of, stack()) if not is_library(name)}
        modules = [
            name
            for name, module in list(sys.modules.items())
            if package(name) not in own and not name.endswith("main__")
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(self._places)
        ]
        self._channel.send(Imported(modules))
