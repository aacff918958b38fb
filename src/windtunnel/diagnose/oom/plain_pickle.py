"""Reads a pickle of plain data: dicts, lists, tuples, strings and numbers.

It has no instruction that imports or calls, so nothing in a file can run. The standard unpickler can be barred from
importing too, but a damaged file can still make it take gigabytes for its memo, or overflow the C stack on a key.
"""

import pickle
import struct
from typing import Any

_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}
_NUMBERS = {
    pickle.BININT2[0]: struct.Struct("<H"),
    pickle.BININT[0]: struct.Struct("<i"),
    pickle.BINFLOAT[0]: struct.Struct(">d"),
}
_STRING_HEADERS = {pickle.SHORT_BINUNICODE[0]: 1, pickle.BINUNICODE[0]: 4}
_PUT_WIDTHS = {pickle.BINPUT[0]: 1, pickle.LONG_BINPUT[0]: 4}
_TUPLE_LENGTHS = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_SKIPPED_BYTES = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_CODE = {*pickle.GLOBAL, *pickle.STACK_GLOBAL, *pickle.INST, *pickle.REDUCE, *pickle.EXT1, *pickle.EXT2, *pickle.EXT4}
_KEY_TYPES = {str, int}
_GET, _LONG_GET, _MEMOIZE, _MARK = pickle.BINGET + pickle.LONG_BINGET + pickle.MEMOIZE + pickle.MARK
_DICT, _SETITEM, _SETITEMS, _BYTE = pickle.EMPTY_DICT + pickle.SETITEM + pickle.SETITEMS + pickle.BININT1
_LIST, _APPEND, _APPENDS, _TUPLE = pickle.EMPTY_LIST + pickle.APPEND + pickle.APPENDS + pickle.TUPLE
_LONG, _STOP = pickle.LONG1 + pickle.STOP


def is_pickle(start: bytes) -> bool:
    return len(start) > 1 and start[:1] == pickle.PROTO and 2 <= start[1] <= 5


def load_plain(data: bytes) -> object:
    """The pickled value. Raises ValueError with a clause that says what is wrong with the file."""
    try:
        return _run(data)
    except (IndexError, KeyError, TypeError, AttributeError, UnicodeError, struct.error) as error:
        raise ValueError("it is damaged or cut short") from error


def _run(data: bytes) -> object:
    """One loop, with the commonest instructions first, since a snapshot has millions of them."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    push, at = stack.append, 0
    while True:
        code = data[at]
        at += 1
        if code == _GET:
            push(memo[data[at]])
            at += 1
        elif code == _LONG_GET:
            push(memo[int.from_bytes(data[at : at + 4], "little")])
            at += 4
        elif code == _MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif code == _MARK:
            marks.append(len(stack))
        elif code == _DICT:
            push({})
        elif code == _BYTE:
            push(data[at])
            at += 1
        elif code in (_SETITEMS, _SETITEM):
            _set_items(stack, marks.pop() if code == _SETITEMS else len(stack) - 2)
        elif code in _PUT_WIDTHS:
            start, at = at, at + _PUT_WIDTHS[code]
            memo[int.from_bytes(data[start:at], "little")] = stack[-1]
        elif code == _STOP:
            return stack.pop()
        else:
            at = _run_rarer(code, data, at, stack, marks)


def _set_items(stack: list[Any], start: int) -> None:
    keys = stack[start::2]
    if not _KEY_TYPES.issuperset(map(type, keys)):
        raise ValueError("it has keys that no snapshot has")
    stack[start - 1].update(zip(keys, stack[start + 1 :: 2], strict=False))
    del stack[start:]


def _run_rarer(code: int, data: bytes, at: int, stack: list[Any], marks: list[int]) -> int:
    if number := _NUMBERS.get(code):
        stack.append(number.unpack_from(data, at)[0])
        return at + number.size
    if code in _STRING_HEADERS or code == _LONG:
        start = at + _STRING_HEADERS.get(code, 1)
        end = start + int.from_bytes(data[at:start], "little")
        body = data[start:end]
        stack.append(int.from_bytes(body, "little", signed=True) if code == _LONG else body.decode(errors="replace"))
        return end
    if code in (_APPENDS, _APPEND):
        start = marks.pop() if code == _APPENDS else len(stack) - 1
        stack[start - 1].extend(stack[start:])
        del stack[start:]
    elif code in _TUPLE_LENGTHS or code == _TUPLE:
        start = marks.pop() if code == _TUPLE else len(stack) - _TUPLE_LENGTHS[code]
        stack[start:] = [tuple(stack[start:])]
    elif code == _LIST or code in _CONSTANTS:
        stack.append([] if code == _LIST else _CONSTANTS[code])
    elif code in _CODE:
        raise ValueError("it asks to run code, which a snapshot never does. Nothing was run")
    elif code not in _SKIPPED_BYTES:
        raise ValueError("it is damaged, or holds objects that no snapshot has")
    return at + _SKIPPED_BYTES.get(code, 0)
