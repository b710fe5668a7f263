"""What a server tells its caller about the workers, as a line of JSON each."""

import msgspec


class Started(msgspec.Struct, frozen=True, tag=True):
    name: str
    pid: int
    start_method: str


class Ended(msgspec.Struct, frozen=True, tag=True):
    name: str
    exit_code: int
    seconds: float
    timed_out: bool


Report = Started | Ended


def encode_report(report: Report) -> bytes:
    # Python's start-up can print before the server has moved the pipe away; hence a fresh line.
    return b"\n" + msgspec.json.encode(report) + b"\n"


def decode_report(line: bytes) -> Report | None:
    try:
        report: Report = msgspec.json.decode(line, type=Report)
    except msgspec.DecodeError:
        return None
    return report
