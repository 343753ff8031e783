"""Notice a save that destroys the only checkpoint before the new one is whole."""

from pathlib import Path

from trainmem.launch.events import Endangered
from trainmem.launch.process.copies import kind_of
from trainmem.launch.process.identity import Process
from trainmem.observe.discovery.frames import users_line
from trainmem.observe.tracking import files
from trainmem.state.checkpoints.formats import is_checkpoint


class OnlyCopy:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._folder = Path(process.launch.dir)
        self._is_renaming = False
        self._told: set[str] = set()
        files.subscribe(process.observer.patches, self._on_file)

    def _on_file(self, operation: files.Operation, path: Path) -> None:
        replaces, self._is_renaming = self._is_renaming, operation == "rename"
        destroys = operation == "delete" or (operation == "overwrite" and not replaces)
        if destroys and path.is_relative_to(self._folder) and self._process.observer.updates.count:
            with files.untold(), self._process.unobserved():
                if operation == "delete" or not files.writes_whole():
                    self._look(operation, path)

    def _look(self, operation: files.Operation, path: Path) -> None:
        doomed = {file for file in (path, *path.rglob("*")) if not file.is_symlink()}
        names = self._process.launch.names(sorted(filter(is_checkpoint, doomed)))
        if names := [name for name in names if kind_of(name) not in self._told]:
            others = self._process.launch.names(list(set(self._folder.rglob("*")) - doomed))
            kept = set(map(kind_of, others))
            for name in (name for name in names if kind_of(name) not in kept):
                self._told.add(kind_of(name))
                self._process.channel.send(Endangered(operation, name, users_line()))
