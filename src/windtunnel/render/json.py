"""Results as one JSON object."""

import json

import msgspec

from windtunnel.core.results.common import Report, Status
from windtunnel.core.results.fix import encode_fix

SCHEMA = 1


def report_as_json(command: str, report: Report, file_failure: str | None = None) -> str:
    fields = {
        name: value
        for name, value in msgspec.to_builtins(report, enc_hook=encode_fix).items()
        if not name.startswith("_")
    }
    if file_failure:
        fields["error"] = _error(file_failure, Status.UNUSABLE_INPUT)
    return _dump({"schema": SCHEMA, "command": command, **fields})


def error_as_json(command: str | None, message: str, status: Status, file: str | None, line: int | None) -> str:
    return _dump({"schema": SCHEMA, "command": command, "findings": [], "error": _error(message, status, file, line)})


def _error(message: str, status: Status, file: str | None = None, line: int | None = None) -> dict[str, object]:
    return {"message": message, "status": int(status), "file": file, "line": line}


def _dump(fields: dict[str, object]) -> str:
    # The standard encoder carries a path that is not valid UTF-8; reading back turns NaN, which JSON lacks, into null.
    return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None), indent=2)
