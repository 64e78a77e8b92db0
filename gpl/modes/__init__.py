"""Modes: the strategies that a task's demos take."""
