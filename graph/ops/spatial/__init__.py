"""Ops on channels-first data: convolutions, pooling, resizing and detection."""
