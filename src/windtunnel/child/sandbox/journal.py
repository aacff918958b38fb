"""The guard's notes for the parent, one JSON object a line, from every process."""

import json


class Journal:
    def __init__(self, file: str) -> None:
        self._file = file

    def note(self, **entry: object) -> None:
        with open(self._file, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
