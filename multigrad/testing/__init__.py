"""Checks for op authors, and marks for `multigrad compare`."""

from multigrad.testing.op_checks import check_op
from multigrad.testing.recording import record, record_model

__all__ = ["check_op", "record", "record_model"]
