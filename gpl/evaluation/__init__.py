"""Evaluation of a run: in closed loop on a task, or offline on a dataset."""
