"""A stack from text: reports, listings, errors and Dockerfiles, in any mix and cut anywhere."""

from windtunnel.diagnose.doctor.paste.reader import read_paste

__all__ = ["read_paste"]
